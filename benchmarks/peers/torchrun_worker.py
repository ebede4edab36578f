"""One rank under torch's DDP, which resumes from rank 0's last checkpoint."""

import pickle
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from benchmarks.commits import CommitLog
from benchmarks.processes import LIFETIME_S
from benchmarks.workloads import optimizer_for

CHECKPOINT_EVERY_STEPS = 5


def train(folder: Path) -> None:
    dist.init_process_group("gloo")
    workload = pickle.loads((folder / "workload").read_bytes())
    network, dataset, commits = workload.network(), workload.dataset(), CommitLog(folder / "commits")
    optimizer, step, checkpoint = optimizer_for(network), 0, folder / "checkpoint"
    if checkpoint.exists():
        weights, moments, step = torch.load(checkpoint)
        network.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    model = DistributedDataParallel(network)
    while True:
        optimizer.zero_grad()
        model(dataset.random_batch(workload.batch_size)).backward()
        optimizer.step()
        step += 1
        commits.append(dist.get_rank(), step, dist.get_world_size())
        if dist.get_rank() == 0 and step % CHECKPOINT_EVERY_STEPS == 0:
            torch.save((network.state_dict(), optimizer.state_dict(), step), folder / "draft")
            (folder / "draft").rename(checkpoint)


if __name__ == "__main__":
    signal.alarm(LIFETIME_S)
    train(Path(sys.argv[1]))
