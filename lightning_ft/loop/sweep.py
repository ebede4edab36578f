"""One pass of validation, test or prediction, in which the live members compute every shard once."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from lightning_ft.data.seeds import derive
from lightning_ft.data.shards import Pass, ShardedLoader
from lightning_ft.data.streams import END, Stream, fingerprint
from lightning_ft.errors import ConfigurationError
from lightning_ft.loop.collectives import Collectives, ShardsLost
from lightning_ft.loop.context import Context
from lightning_ft.loop.loaders import Source

T = TypeVar("T")

_DEEPEST_NESTING = 3


class Sweep(Generic[T]):
    def __init__(self, context: Context, collectives: Collectives) -> None:
        self._context = context
        self._collectives = collectives
        self._done: dict[tuple[int, int], T] = {}
        self._contributors: set[int] = set()

    def check_streams(self, sources: list[Source]) -> None:
        """A stream is dealt out batch by batch, which is only right if it is the same on every replica."""
        for index, source in enumerate(sources):
            if isinstance(source, Stream):
                first = next(source.whole(self._pass(index).seed), END)
                own = None if first is END else fingerprint(first)
                prints = self._context.member.gather(f"the first batch of loader {index}", lambda own=own: own)  # type: ignore[misc]
                if len(set(prints.values())) > 1:
                    raise ConfigurationError(
                        f"Evaluation loader {index} is a stream that differs between the replicas, so nobody could "
                        "redo the part of one that is lost. Let every replica yield the whole stream, whose batches "
                        "are then dealt out, or use a map-style dataset."
                    )

    def batches(self, source: Source, index: int, shard: int) -> Iterator[Any]:
        if isinstance(source, ShardedLoader):
            return source.batches(shard, self._pass(index))
        return itertools.islice(source.whole(self._pass(index).seed), shard, None, self._context.size)

    def plan(self, source: ShardedLoader, index: int, shard: int) -> list[Any]:
        return source.plan(shard, self._pass(index))

    def enter_batch(self, index: int, position: int, shard: int) -> None:
        self._context.vitals.working_on(evaluating=True, batch=position, shard=shard)
        self._context.reseed("evaluation", self._context.trainer.global_step, index, position, shard)

    def share(self, index: int, compute: Callable[[int], T]) -> list[T]:
        """The result of `compute` for each shard of loader `index`, whoever ran it."""
        member = self._context.member

        def own_shards() -> dict[int, T]:
            shards = member.view.shards_of(member.seat.slot)
            for shard in shards:
                if (index, shard) not in self._done:
                    with self._collectives.guarded(_refuse_collective):
                        self._done[index, shard] = compute(shard)
            return {shard: self._done[index, shard] for shard in shards}

        outcome = member.gather(f"the end of evaluation loader {index}", own_shards)
        self._contributors |= outcome.keys()
        results = {shard: result for shards in outcome.values() for shard, result in shards.items()}
        return [results[shard] for shard in range(self._context.size)]

    def run(self, loaders: Callable[[], None], end_hooks: Callable[[], None], rewind: Callable[[], None]) -> None:
        """The end hooks may gather what each replica collected. If one is lost, so is that, and all is repeated.

        Shards that a survivor has computed are not run again, so the user's own lists hold each sample once.
        """
        module = self._context.module
        while True:
            self._contributors = set()
            loaders()
            restore = _remember_attributes([module, *self._context.user_callbacks])
            hook, self._collectives.required = module._current_fx_name, self._contributors
            self._context.reseed("evaluation end", self._context.trainer.global_step)
            try:
                return end_hooks()
            except ShardsLost:
                restore()
                module._current_fx_name = hook
                rewind()
            finally:
                self._collectives.required = set()

    def _pass(self, index: int) -> Pass:
        trainer = self._context.trainer
        return Pass(trainer.current_epoch, derive(self._context.seed, "evaluation data", trainer.global_step, index))


def _refuse_collective(purpose: str) -> None:
    raise ConfigurationError(
        f"{purpose} cannot work: replicas evaluate different numbers of batches, since shards are not padded and "
        "survivors take over those of the lost. Collect the values, and gather them in the epoch's end hook."
    )


def _remember_attributes(owners: list[object]) -> Callable[[], None]:
    """Returns a function that undoes assignments to the objects' attributes, and changes to their lists and dicts."""
    saved: list[tuple[Any, Any]] = []

    def remember(container: Any, depth: int) -> None:
        if isinstance(container, dict | list | set) and depth <= _DEEPEST_NESTING:
            saved.append((container, dict(container) if isinstance(container, dict) else list(container)))
            for item in container.values() if isinstance(container, dict) else container:
                remember(item, depth + 1)

    for owner in owners:
        remember(vars(owner), 0)

    def restore() -> None:
        for container, contents in saved:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(contents)

    return restore
