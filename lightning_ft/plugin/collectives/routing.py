"""Where a collective of `torch.distributed` is performed, and what becomes of it if a rank is missing."""

import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor

from lightning_ft.errors import UnrelatedFailure
from lightning_ft.membership.replicas import in_whole_replicas, siblings_of
from lightning_ft.plugin.collectives.live_members import Call, Collectives
from lightning_ft.plugin.patches import Patch
from lightning_ft.transport.backend import GradientBackend
from lightning_ft.transport.channel import Channel
from lightning_ft.transport.device_peers import DeviceOperations
from lightning_ft.transport.operations import Operation
from lightning_ft.transport.roll_call import format_ranks
from lightning_ft.transport.virtual_group import Linked

_Answer = tuple[list[Tensor], list[int]]
"""The results, and the ranks that they come from."""

_MOST_RECORDED_BYTES, _MOST_RECORDED_CALLS = 4096, 64
"""Of a hook's collectives among siblings. More are the model's own, whose weights a joiner is sent afterwards."""


class Routing:
    """In a phase that needs everyone it is a plain transfer. Elsewhere the living answer it, and that is reported."""

    def __init__(self, collectives: Collectives, backend: GradientBackend) -> None:
        self._collectives = collectives
        self._member = collectives.member
        self._siblings = siblings_of(self._member.slot, self._member.workers)
        is_linked = self._member.workers > 1 and backend.has_own_backend
        self.linked = Linked(self._siblings, backend.device) if is_linked else None
        self._on_devices = DeviceOperations(backend)

    def __call__(self, operation: Operation) -> list[Tensor]:
        collectives, member = self._collectives, self._member
        if member.workers > 1 and all(rank in self._siblings for rank in operation.ranks):
            return self._among_siblings(operation)
        is_world = len(operation.ranks) == member.size and not operation.is_p2p
        if operation.name == "barrier" and (collectives.alone or (is_world and collectives.guard is None)):
            collectives.barrier(None)
            return []
        call = Call(collectives.purpose_of(operation.name), has_all_ranks=True, source=operation.source)
        key = collectives.next_key(f"{call.purpose} of {list(operation.ranks)}")
        if collectives.is_recalled(key):
            return self._recall(call.purpose, collectives.recall(key), operation.alone)
        collectives.announce(call)
        collectives.check_source(call)
        if member.needs_everyone:
            results = member.transfer(functools.partial(operation.perform, members=member.view.slots))
        else:
            results, present = self._among_all(operation, call) if is_world else self._among_some(operation)
            if missing := sorted(set(operation.ranks) - set(present)):
                self._go_without(operation, call, missing)
        collectives.record(key, results, is_common=is_world and operation.is_alike)
        return results

    def let_the_leader_speak(self) -> None:
        """`[value if is_global_zero else None]` from rank 0 would come out as None once another rank leads."""
        stock, collectives = dist.broadcast_object_list, self._collectives

        def broadcast_object_list(
            object_list: list[Any], src: int | None = None, group: Any = None, *a: Any, **k: Any
        ) -> None:
            # It is recorded whole, since a source that replays it takes its own objects and not the recorded bytes.
            purpose = collectives.purpose_of("broadcast_object_list")
            key = collectives.next_key(purpose)
            if collectives.is_recalled(key):
                object_list[:] = self._recall(purpose, collectives.recall(key), lambda: object_list)
                return
            with collectives.off_the_record():
                send(object_list, src, group, *a, **k)
            collectives.record(key, list(object_list), is_common=group in (None, dist.group.WORLD))

        def send(object_list: list[Any], src: int | None, group: Any, *a: Any, **k: Any) -> None:
            own = list(object_list)
            stock(object_list, src, group, *a, **k)
            if (
                not (src or k.get("group_src"))
                and group in (None, dist.group.WORLD)
                and all(x is None for x in object_list)
            ):
                leaders: Any = collectives.broadcast(None if all(x is None for x in own) else own, 0)
                object_list[:] = leaders or own

        Patch.OBJECT_BROADCAST.replace(broadcast_object_list)

    def let_the_leader_gather(self) -> None:
        """Torch gives a full state dict on the CPU to rank 0 alone, and programs save it if `is_global_zero`."""
        from torch.distributed import _state_dict_utils

        stock: Callable[..., Any] = _state_dict_utils._iterate_state_dict
        member = self._member

        def iterate(*args: Any, **options: Any) -> Any:
            if options.get("ranks_only") != (0,) or options.get("pg") is not None or not member.healed:
                return stock(*args, **options)
            while True:
                leader = member.view.leader
                state = stock(*args, **options | {"ranks_only": (0, leader)})
                if member.view.leader == leader:
                    return state

        Patch.FULL_STATE.replace(iterate)

    def _among_siblings(self, operation: Operation) -> list[Tensor]:
        """Every whole replica makes its own, so it is no obstacle to a takeover. No answer ever lacks a sibling."""
        collectives, member = self._collectives, self._member
        purpose, hook = collectives.purpose_of(operation.name), collectives.trainer.lightning_module._current_fx_name
        if member.is_on_its_own:
            raise RuntimeError(f"{purpose} needs the other workers of the replica")
        key = collectives.next_key(f"{purpose} among siblings")
        if collectives.is_recalled(key):
            recorded = (collectives.recall(key) or {}).get(member.slot)
            return operation.alone() if recorded is None else recorded

        def is_whole() -> bool:
            return member.slot in in_whole_replicas(member.view.slots, member.workers)

        def perform_if_whole() -> list[Tensor]:
            return member.run(self._job(operation)) if is_whole() else []

        if member.in_phase:
            try:
                results = member.transfer(self._job(operation))
            finally:
                self._on_devices.await_release()  # A kernel that waits for a lost sibling would hold up all others.
        elif operation.is_p2p:  # Not every member makes the call, so it cannot be a round.
            if not is_whole() or (sent := member.try_transfer(self._job(operation))) is None:
                raise UnrelatedFailure(f"{purpose} has failed, since a worker was lost")
            results = sent
        else:
            results = member.commit(f"the agreement on {purpose}", perform_if_whole)
            member.leave_if_broken()
            collectives.require_all_in(member.flags)
        is_programs = collectives.guard is None and hook not in (None, "configure_model")
        if is_programs and key[2] < _MOST_RECORDED_CALLS and sum(r.nbytes for r in results) <= _MOST_RECORDED_BYTES:
            collectives.record(key, [result.cpu() for result in results], is_common=False)
        return results

    def _job(self, operation: Operation) -> Callable[[Channel], list[Tensor]]:
        """Among siblings, in the present view."""
        slots = self._member.view.slots
        if operation.device.type == "cpu":
            return functools.partial(operation.perform, members=slots)
        return self._on_devices.job(operation, slots, self._collectives.trainer.global_step)

    def _among_all(self, operation: Operation, call: Call) -> _Answer:
        member = self._member

        def perform() -> _Answer:
            slots = member.view.slots
            return member.run(functools.partial(operation.perform, members=slots)), slots

        answer = member.commit(f"the agreement on {call.purpose}", perform)
        self._collectives.require_all_in(member.flags)
        return answer

    def _among_some(self, operation: Operation) -> _Answer:
        """The other members do not know of the call, so it cannot be a round."""
        member, slots = self._member, self._member.view.slots
        results = member.try_transfer(functools.partial(operation.perform, members=slots))
        return (operation.alone(), [member.slot]) if results is None else (results, slots)

    def _go_without(self, operation: Operation, call: Call, missing: list[int]) -> None:
        if operation.name == "barrier":
            return
        self._collectives.go_without(call.purpose, missing)
        if operation.source in missing:
            raise UnrelatedFailure(f"{call.purpose} has no answer without the lost rank {format_ranks(missing)}")

    def _recall(self, purpose: str, recorded: dict[int, Any] | None, alone: Callable[[], list[Any]]) -> list[Any]:
        for slot in (self._member.slot, Collectives.EVERYONE):
            if recorded and slot in recorded:
                return recorded[slot]
        self._collectives.on_shortfall(f"replica {self._member.slot} had to make {purpose} alone")
        return alone()
