"""Tells the evaluation streams that are whole on every replica, and can be dealt out, from those that are split."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from lightning_ft.data.plans import keeping_generators, sampler_that_splits, without_padding
from lightning_ft.data.streams import END, Stream
from lightning_ft.events import say
from lightning_ft.plugin.collectives.live_members import Call, Collectives
from lightning_ft.plugin.loaders import Source
from lightning_ft.transport.digests import fingerprint

WHOLE, UNKNOWN, SPLIT = range(3)
"""Each replica reads all of its own stream, as under ddp, unless that is known to be whole. The highest vote counts."""


class EvaluationStreams:
    """The streams among one pass's loaders."""

    def __init__(self, collectives: Collectives, sources: list[Source], seed_of: Callable[[int], int]) -> None:
        self.kinds: dict[int, int] = {}
        """By loader."""
        self._collectives = collectives
        self._member = collectives.member
        self._streams = {index: source for index, source in enumerate(sources) if isinstance(source, Stream)}
        self._seed_of = seed_of
        self._prints: dict[int, list[str | None]] = {}

    @property
    def call(self) -> Call | None:
        """If the pass needs every replica, why."""
        own = [index for index in self.kinds if self.is_own(index)]
        return Call(f"evaluation loader {own[0]}, which each replica reads for itself,") if own else None

    def is_own(self, index: int) -> bool:
        return self.kinds.get(index, WHOLE) != WHOLE

    def sort(self) -> None:
        """By their first batches."""
        member, known = self._member, self._collectives.stream_kinds
        for index, stream in self._streams.items():
            if sampler_that_splits(stream.loader) is not None and member.size > 1:
                known[index] = SPLIT
            is_open = known.get(index, WHOLE) == WHOLE and member.size > 1
            own = known.get(index), self._first_print(index) if is_open else ""
            votes = member.gather(f"the first batch of loader {index}", lambda own=own: own).values()  # type: ignore[misc]
            kinds = [kind for kind, _ in votes if kind is not None]
            if max(kinds, default=WHOLE) == WHOLE and (len(votes) > 1 or member.size == 1):
                kinds.append(_kind_of([each for _, each in votes]))
            if kinds:
                self._learn(index, max(kinds))
            self.kinds[index] = known.get(index, UNKNOWN)
        if call := self.call:
            self._collectives.on_call(call)

    def batches(self, index: int, shard: int, *, padded: bool) -> Iterator[Any]:
        stream, size = self._streams[index], self._collectives.data_shards
        whole = stream.whole(self._seed_of(index))
        if self.is_own(index):
            with without_padding(None if padded else sampler_that_splits(stream.loader)):
                yield from whole if shard == self._member.slot else ()
            return
        prints = self._prints[index] = []
        shard = self._collectives.sizes.data_shard(shard)
        while turn := list(itertools.islice(whole, size)):
            prints.append(fingerprint(turn) if size > 1 else "")
            yield from [turn[shard % len(turn)]] if padded else turn[shard : shard + 1]
        prints.append("end")

    def confirm(self) -> None:
        """A stream may only begin alike. Then the pass is done again, and each replica reads its own."""
        member, own, self._prints = self._member, self._prints, {}
        if WHOLE not in self.kinds.values() or member.size == 1:
            return
        everyones = member.gather("the batches of the evaluation's streams", lambda: own).values()
        for index in self.kinds:
            prints = [each[index] for each in everyones if index in each]
            if (kind := max((_kind_of(turn) for turn in zip(*prints, strict=False)), default=WHOLE)) != WHOLE:
                self._learn(index, kind)
                member.lose_phase("an evaluation stream differs between the replicas")

    def _learn(self, index: int, kind: int) -> None:
        known = self._collectives.stream_kinds
        if kind not in (WHOLE, known.get(index)) and self._member.leads:
            finding = (
                "differs between the replicas, and is taken to be split" if kind == SPLIT else "cannot be compared"
            )
            say(f"evaluation loader {index} {finding}; each replica reads all of its own, as under ddp")
        known[index] = kind

    def _first_print(self, index: int) -> str | None:
        stream = self._streams[index]
        with keeping_generators(stream.loader):
            first = next(stream.whole(self._seed_of(index)), END)
        return "end" if first is END else fingerprint(first)


def _kind_of(prints: Any) -> int:
    return UNKNOWN if None in prints else SPLIT if len(set(prints)) > 1 else WHOLE
