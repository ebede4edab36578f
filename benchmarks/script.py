"""A program such as users write, for `start_method="script"` to run again: it takes seconds to come to `fit`."""

import sys
import time
from pathlib import Path

from benchmarks.commits import CommitLog
from benchmarks.lightning_jobs import ours
from benchmarks.workloads import SMALL_DEVICE

BUILDING_S = 2.0

if __name__ == "__main__":
    folder, replicas, start_method = sys.argv[1:]
    job = ours(SMALL_DEVICE, int(replicas), start_method=start_method)
    job.folder, job.commits = Path(folder), CommitLog(Path(folder, "commits"))
    time.sleep(BUILDING_S)
    job.fit()
