"""Lightning's validation and test loop, sharded over the live members."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.loops import _EvaluationLoop
from lightning.pytorch.loops.utilities import _no_grad_context, _select_data_fetcher
from lightning.pytorch.trainer.connectors.data_connector import _parse_num_batches
from lightning.pytorch.trainer.states import RunningStage, TrainerFn
from lightning.pytorch.utilities import CombinedLoader
from torch.utils._pytree import tree_unflatten
from typing_extensions import override

from lightning_ft.attributes.copy_on_write import WatchForWrites
from lightning_ft.data.seeds import Seeds
from lightning_ft.plugin.collectives.live_members import Collectives
from lightning_ft.plugin.evaluation.passes import EvaluationPass
from lightning_ft.plugin.loaders import Source, take_sources
from lightning_ft.plugin.metrics.logged_values import SharedResults, Tally
from lightning_ft.plugin.metrics.torchmetrics_states import State
from lightning_ft.plugin.metrics.torchmetrics_sync import (
    ShardMetrics,
    count_inherited_states_once,
    export_common_states,
    hold_whole_states,
    restore_common_states,
)
from lightning_ft.plugin.patches import Patch

_Scores = tuple[Tally, dict[str, State]]


def install(loop: _EvaluationLoop, seeds: Seeds, collectives: Collectives) -> None:
    Patch.EVALUATION_LOOP.change_class(loop, _Evaluation, seeds=seeds, collectives=collectives, sources=[])
    loop._results = SharedResults(False, collectives)
    collectives.gather_collections_whole()
    count_inherited_states_once(loop.trainer)


def survey(loop: _EvaluationLoop) -> None:
    """For the founders of a `fit`, as training starts."""
    if isinstance(loop, _Evaluation):
        EvaluationPass(loop.collectives, loop.seeds, loop.sources).survey()


class _Evaluation(_EvaluationLoop):
    """Evaluates shard by shard at the end of the pass, where Lightning would have gone batch by batch."""

    seeds: Seeds
    collectives: Collectives
    sources: list[Source]
    current_pass: EvaluationPass[_Scores]
    metrics: ShardMetrics
    _results: SharedResults

    @override
    def setup_data(self) -> None:
        super().setup_data()
        self.sources = take_sources(self._combined_loader) or self.sources

    @override
    def reset(self) -> None:
        self._has_run = False
        self._logged_outputs = []
        self.batch_progress.reset_on_run()
        self._data_fetcher = _select_data_fetcher(self.trainer, self.trainer.state.stage or RunningStage.VALIDATING)

    @override
    @_no_grad_context
    def run(self) -> list[dict[str, Any]]:
        self._catch_up_on_loaders()
        self.setup_data()
        if self.skip:
            return []
        self.reset()
        self.current_pass = EvaluationPass(self.collectives, self.seeds, self.sources)
        self.seeds.reseed("evaluation start", self.trainer.global_step)
        with WatchForWrites():
            self.on_run_start()
        self.metrics = ShardMetrics(self.trainer)
        outputs = self.on_run_end()
        self.seeds.reseed("after evaluation", self.trainer.global_step)
        return outputs

    @override
    def teardown(self) -> None:
        super().teardown()
        hold_whole_states(self.trainer)

    @override
    def on_save_checkpoint(self) -> dict[str, Any]:
        # A checkpoint that is saved in a hook may come just before the metrics are reset.
        trainer = self.trainer
        between_steps = trainer.state.fn == TrainerFn.FITTING and trainer.lightning_module._current_fx_name is None
        return {"metrics": export_common_states(self.trainer)} if between_steps and self.trainer.training else {}

    @override
    def on_load_checkpoint(self, state_dict: dict[str, Any]) -> None:
        if "metrics" in state_dict:
            restore_common_states(self.trainer, state_dict["metrics"])

    @override
    def _on_evaluation_epoch_end(self) -> None:
        """`on_run_end` calls this before any score reaches a logger or a monitoring callback."""
        restore_results = self._results.remember()

        def rewind() -> None:
            self._logged_outputs = []
            restore_results()
            self.metrics.rewind()

        hook = "on_test_epoch_end" if self.trainer.testing else "on_validation_epoch_end"
        self.current_pass.run(self._evaluate_loaders, hook, lambda: self._results.agree_on_hook_values(hook), rewind)
        self.collectives.on_scores()
        self.trainer._logger_connector.on_epoch_end()

    @override
    def _on_evaluation_end(self, *args: Any, **kwargs: Any) -> None:
        with self.current_pass.concluded():
            super()._on_evaluation_end(*args, **kwargs)

    def _catch_up_on_loaders(self) -> None:
        """Setting loaders up takes rounds, which a joiner that has missed it cannot ask of the others."""
        own = None if self._combined_loader is None else self._last_val_dl_reload_epoch
        outcome = self.collectives.member.gather("the start of evaluation", lambda: own)
        if own is None and (epochs := [epoch for epoch in outcome.values() if epoch is not None]):
            with self.collectives.replaying():
                self.setup_data()
            self._last_val_dl_reload_epoch = max(epochs)

    def _count_streams_batches(self) -> None:
        """Lightning has been told a length before it was known whether the stream is dealt out."""
        stage, streams = self._stage, self.current_pass.streams
        for index in streams.kinds:
            if length := sized_len(self.sources[index].loader):
                share = length if streams.is_own(index) else -(-length // self.collectives.data_shards)
                limit = getattr(self.trainer, f"limit_{stage.dataloader_prefix}_batches")
                self._max_batches[index] = _parse_num_batches(stage, share, limit)

    def _evaluate_loaders(self) -> None:
        self._count_streams_batches()
        for index in range(len(self.sources) if self._is_sequential else 1):
            scores = self.current_pass.share(index, lambda shard, index=index: self._evaluate_shard(index, shard))  # type: ignore[misc]
            several = self._is_sequential and len(self.sources) > 1
            self._results.dataloader_idx = index if several else None
            self._results.apply([tally for tally, _ in scores])
            self.metrics.apply([states for _, states in scores], self.current_pass.own_shards(index))
            self._results.agree_on_hook_values(f"the values of evaluation loader {index}")
            self._store_dataloader_outputs()
        self._has_run = not self.trainer.sanity_checking
        self.trainer._logger_connector._evaluation_epoch_end()

    def _evaluate_shard(self, index: int, shard: int) -> _Scores:
        scores: _Scores = ({}, {})
        with self._results.tallying(scores[0]), self.metrics.recording(shard, scores[1]):
            for position, batch in enumerate(self._batches(index, shard)):
                self.current_pass.enter_batch(index, position, shard)
                self.batch_progress.is_last_batch = position + 1 == self.max_batches[index]
                self._evaluation_step(batch, position, index, None)
        return self._results.read(scores[0])(), scores[1]

    def _batches(self, index: int, shard: int) -> Iterator[Any]:
        def limited(leaf: int, shard: int = shard) -> Iterator[Any]:
            limit = self.max_batches[leaf]
            batches = self.current_pass.batches(self.sources[leaf], leaf, shard)
            return itertools.islice(batches, None if math.isinf(limit) else int(limit))

        if self._is_sequential or self._combined_loader is None:
            return limited(index)

        def cycled(leaf: int) -> Iterator[Any]:
            # A loader with nothing for this shard would end the cycle, and with it the others' batches.
            batches = limited(leaf)
            first = list(itertools.islice(batches, 1))
            yield from itertools.chain(first, batches) if first else limited(leaf, 0)

        iterate = cycled if self._combined_loader._mode == "max_size_cycle" else limited
        leaves = [_Reiterable(iterate, leaf) for leaf in range(len(self.sources))]
        combined = CombinedLoader(leaves, self._combined_loader._mode)
        spec = self._combined_loader._spec
        return (tree_unflatten(parts, spec) for parts, _, _ in combined)


class _Reiterable:
    def __init__(self, iterate: Callable[[int], Iterator[Any]], leaf: int) -> None:
        self._iterate, self._leaf = iterate, leaf

    def __iter__(self) -> Iterator[Any]:
        return iter(self._iterate(self._leaf))
