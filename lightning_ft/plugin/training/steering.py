"""Notices a validation that steers training by something that depends on which replica has evaluated which shard."""

from collections.abc import Iterator
from contextlib import contextmanager

from lightning_ft.attributes.records import is_blank
from lightning_ft.attributes.tracker import Sights
from lightning_ft.plugin.accessors import optimizer_settings
from lightning_ft.plugin.collectives.live_members import Collectives
from lightning_ft.plugin.state.own_state import OwnState
from lightning_ft.plugin.training.watch import StepWatch


@contextmanager
def watching_validation(collectives: Collectives, state: OwnState, watch: StepWatch) -> Iterator[None]:
    """Looks at what its hooks change once they have gathered. Monitored values are judged where they are logged."""
    trainer = collectives.trainer
    before: list[tuple[Sights, object]] = []

    def look() -> tuple[Sights, object]:
        watch.look_between_batches()
        return state.tracker.sights, (optimizer_settings(trainer), trainer.should_stop)

    collectives.on_pooling = lambda: None if before else before.append(look())
    try:
        yield
        if before and (pooling := collectives.pooling):
            (sights, settings), (now, settings_now) = before[0], look()
            changed = [n for n in state.tracker.changed_since(sights) if not is_blank(now[n].record)]
            if settings != settings_now or any(map(state.matters, changed)):
                collectives.steer_by(*pooling)
    finally:
        collectives.on_pooling, collectives.pooling = None, None
