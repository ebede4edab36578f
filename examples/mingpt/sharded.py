"""The same GPT, shared among the workers of a replica. This is what Lightning's `ModelParallelStrategy` needs too."""

from typing_extensions import override

from examples.mingpt.model import GPT


class ShardedGPT(GPT):
    """Tensor parallelism splits each feed-forward network. FSDP2 shards all weights, and gathers them by layer."""

    @override
    def configure_model(self) -> None:
        if (mesh := self.device_mesh) is None:
            return  # one process has the whole model, as for the final report
        # Here, since they take a second to import.
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        if mesh["tensor_parallel"].size() > 1:
            for layer in self.layers:
                plan = {"widen": ColwiseParallel(), "narrow": RowwiseParallel()}
                parallelize_module(layer, mesh["tensor_parallel"], plan)
        if mesh["data_parallel"].size() > 1:
            for part in (*self.layers, self):
                fully_shard(part, mesh=mesh["data_parallel"])
