"""Lightning's prediction loop. Whole batches are dealt out, so the result is that of a single process."""

import functools
from typing import Any

from lightning.pytorch.callbacks import BasePredictionWriter
from lightning.pytorch.loops import _PredictionLoop
from lightning.pytorch.loops.utilities import _no_grad_context, _select_data_fetcher
from lightning.pytorch.trainer.states import RunningStage
from typing_extensions import override

from lightning_ft.data.seeds import Seeds
from lightning_ft.data.shards import ShardedLoader
from lightning_ft.errors import ConfigurationError
from lightning_ft.plugin.accessors import callbacks_of
from lightning_ft.plugin.collectives.live_members import Collectives
from lightning_ft.plugin.evaluation.passes import EvaluationPass
from lightning_ft.plugin.evaluation.streams import UNKNOWN
from lightning_ft.plugin.loaders import Source, take_sources
from lightning_ft.plugin.patches import Patch

_Outputs = dict[int, Any]
"""By the batch's position in its loader."""


def install(loop: _PredictionLoop, seeds: Seeds, collectives: Collectives) -> None:
    Patch.PREDICTION_LOOP.change_class(loop, _Prediction, seeds=seeds, collectives=collectives)
    collectives.gather_collections_whole()
    # Or else Lightning injects a sampler that splits each batch, and wraps the batch sampler.
    Patch.SAMPLER.replace(lambda loader, **_: loader, on=loop.trainer._data_connector)


class _Prediction(_PredictionLoop):
    seeds: Seeds
    collectives: Collectives
    sources: list[Source]
    current_pass: EvaluationPass[_Outputs]

    @override
    @_no_grad_context
    def run(self) -> Any:
        self.setup_data()
        self.sources = take_sources(self._combined_loader) or []
        if self.skip:
            return None
        if self._combined_loader is not None and self._combined_loader._mode != "sequential":
            raise ConfigurationError("predict takes several loaders only as CombinedLoader(mode='sequential').")
        self.batch_progress.reset_on_run()
        self._data_fetcher = _select_data_fetcher(self.trainer, RunningStage.PREDICTING)
        self.epoch_batch_indices = [[] for _ in self.sources]
        self._predictions = [[] for _ in self.sources]
        self.current_pass = EvaluationPass(self.collectives, self.seeds, self.sources)
        self.on_run_start()
        everything: list[list[Any]] = []

        def predict_loaders() -> None:
            everything[:] = [self._predict_loader(index) for index in range(len(self.sources))]

        # A replica that is lost before it has written its predictions leaves them to the survivors.
        written = functools.partial(self.collectives.barrier, "the end of prediction")
        self.current_pass.run(predict_loaders, "on_predict_epoch_end", written, self._forget_lost_attempt)
        with self.current_pass.concluded():
            self._on_predict_end()
        self._on_predict_model_train()
        if not self.return_predictions:
            return None
        return everything[0] if len(everything) == 1 else everything

    def _forget_lost_attempt(self) -> None:
        if self.collectives.member.phase_is_lost:
            self.epoch_batch_indices = [[] for _ in self.sources]
            self._predictions = [[] for _ in self.sources]

    def _predict_loader(self, index: int) -> list[Any]:
        shards = self.current_pass.share(index, lambda shard: self._predict_shard(index, shard))
        if self.current_pass.streams.kinds.get(index) == UNKNOWN:
            shards = shards[:1]  # Each may have had the whole stream, and ddp's caller gets rank 0's.
        outputs = {position: output for shard in shards for position, output in shard.items()}
        return [outputs[position] for position in sorted(outputs)]

    def _predict_shard(self, index: int, shard: int) -> _Outputs:
        source, size, outputs = self.sources[index], self.collectives.data_shards, {}
        plan = self.current_pass.plan(source, index, shard) if isinstance(source, ShardedLoader) else None
        # If the user has split the data, the loader's length and its limit count one shard's batches.
        is_split = source.has_sampler if isinstance(source, ShardedLoader) else self.current_pass.streams.is_own(index)
        limit = self.max_batches[index] * (size if is_split else 1)
        for turn, batch in enumerate(self.current_pass.batches(source, index, shard)):
            # Unique across replicas, so that a survivor's files for an adopted shard do not replace its own.
            position = turn * size + self.collectives.sizes.data_shard(shard)
            if (turn * size if self.current_pass.is_padded else position) >= limit:
                break
            self.current_pass.enter_batch(index, position, shard)
            self.current_batch_indices = plan[turn] if plan else []
            self._predict_step(batch, position, index, None)
            if self.return_predictions and position < limit:
                outputs[position] = self._predictions[index][-1]
        return outputs

    @override
    def _store_data_for_prediction_writer(self, batch_idx: int, dataloader_idx: int) -> bool:
        writers = [callback for callback in callbacks_of(self.trainer) if isinstance(callback, BasePredictionWriter)]
        at_the_end = any(writer.interval.on_epoch for writer in writers)
        if at_the_end and self.current_batch_indices != []:
            self.epoch_batch_indices[dataloader_idx].append(self.current_batch_indices)
        return at_the_end
