"""Unmodified PyG: its data modules, and a loader with an iterator of its own."""

import lightning.pytorch as pl
import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.data.lightning import LightningDataset
from torch_geometric.loader import NodeLoader
from torch_geometric.nn import GCN, global_mean_pool
from torch_geometric.sampler import BaseSampler, SamplerOutput
from torch_geometric.utils import k_hop_subgraph

from tests.ecosystem.runs import follows_ddp_and_keeps_its_bits, options_for


def ring(size):
    nodes = torch.arange(size)
    features = torch.randn(size, 4, generator=torch.Generator().manual_seed(size))
    return Data(x=features, y=features.sum(1), edge_index=torch.stack([nodes, nodes.roll(1)]))


class Neighbours(BaseSampler):
    """PyG's own needs a compiled extension."""

    def __init__(self, graph):
        self.edges = graph.edge_index

    def sample_from_nodes(self, index):
        reached, _, _, kept = k_hop_subgraph(index.node, 1, self.edges)
        nodes = torch.cat([index.node, reached[~torch.isin(reached, index.node)]])
        row, col = (self.edges[:, kept, None] == nodes).int().argmax(-1)
        return SamplerOutput(nodes, row, col, kept.nonzero().flatten(), metadata=(index.input_id, None))

    def sample_from_edges(self, index, neg_sampling=None):
        raise NotImplementedError


class Net(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.gcn = GCN(4, 8, 2, 1)

    def forward(self, graph):
        outputs = torch.stack([self.gcn(graph.x, graph.edge_index)[:, 0], graph.y], 1)
        return outputs[: graph.batch_size] if graph.batch is None else global_mean_pool(outputs, graph.batch)

    def training_step(self, graph):
        return self(graph).diff().square().mean()

    def validation_step(self, graph):
        errors = self(graph).diff().square()
        self.log("error", errors.mean(), batch_size=len(errors), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


def nodes(**options):
    graph = ring(48)
    return NodeLoader(graph, Neighbours(graph), batch_size=4, **options)


def graphs():
    rings = [ring(size) for size in range(3, 27)]
    return LightningDataset(rings, rings, pred_dataset=rings, batch_size=2)


@pytest.mark.parametrize("level", [pytest.param("nodes", id="nodes-quick"), "graphs"])
def test_pyg(tmp_path, level):
    def train(mode):
        trainer, model = pl.Trainer(max_epochs=2, **options_for(tmp_path, mode, pl)), Net()
        data = graphs()
        train, held_out = (
            (nodes(shuffle=True), nodes()) if level == "nodes" else (data.train_dataloader(), data.val_dataloader())
        )
        trainer.fit(model, train, held_out)
        error = trainer.callback_metrics["error"]
        if mode == "ddp":  # whose forks return no predictions
            trainer = pl.Trainer(**options_for(tmp_path, mode, pl) | {"strategy": "auto", "devices": 1})
        predictions = trainer.predict(model, nodes() if level == "nodes" else data.predict_dataloader())
        return model.state_dict() | {"error": error, "predictions": torch.cat(predictions)}

    follows_ddp_and_keeps_its_bits(tmp_path, train)
