"""Lightning's own DDP, with a start that cannot hang and does not send weights that every rank already has."""

import hashlib
import threading
import time
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar
from weakref import WeakSet

import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from typing_extensions import override

from lightning_ft.codec import bytes_of
from lightning_ft.deadlines import BackgroundCall, Overdue
from lightning_ft.engine.initial_sync import Fingerprints, SyncReport, fingerprints, plan_sync
from lightning_ft.errors import ConfigurationError, PreBarrierTimeout
from lightning_ft.events import EventLog, say
from lightning_ft.plugin.namespaces import suit_to_its_trainer
from lightning_ft.plugin.patches import Patch
from lightning_ft.plugin.start_watch import StartWatch
from lightning_ft.plugin.state.reading_io import ReadingIO
from lightning_ft.plugin.state.snapshot_file import checksum_in_name
from lightning_ft.settings import Duration, InitSync, check_choice, to_seconds
from lightning_ft.transport.gloo_flags import rank_as_sequence_number
from lightning_ft.transport.pre_barrier import LaunchVariables, meet
from lightning_ft.variables import with_variables

# DDP leaves each rank with buffers of its own last batch. That is no mismatch when `test` or another `fit` follows.
_trained: WeakSet[Module] = WeakSet()
T = TypeVar("T")


class GuardedDDPStrategy(DDPStrategy):
    """`DDPStrategy` with a guarded start. Training itself is DDP's, so it does not survive the loss of a rank.

    Args:
        pre_barrier: Take a roll call and pass a gloo barrier before the process group is set up.
        pre_barrier_timeout: For the pre-barrier, and again for setting up the group. Seconds or a `timedelta`.
            A rank whose hooks then keep the others waiting for as long is named, and gets DDP's `timeout`.
        fast_rendezvous: Set gloo groups up with less traffic to the store.
        init_sync: `True` sends rank 0's initial state to all. `False` sends nothing, and raises if the ranks' digests
            differ. `"auto"` sends only what differs.
        kwargs: As in `DDPStrategy`.
    """

    strategy_name = "guarded_ddp"

    @with_variables
    def __init__(
        self,
        *,
        pre_barrier: bool = True,
        pre_barrier_timeout: Duration = 300,
        fast_rendezvous: bool = True,
        init_sync: InitSync = "auto",
        **kwargs: Any,
    ) -> None:
        if timeout := kwargs.get("timeout"):
            kwargs["timeout"] = timedelta(seconds=to_seconds("timeout", timeout))
        super().__init__(**kwargs)
        Patch.DDP_WRAPPER.check([self])
        check_choice("pre_barrier", pre_barrier, True, False)
        check_choice("fast_rendezvous", fast_rendezvous, True, False)
        check_choice("init_sync", init_sync, True, False, "auto")
        self._pre_barrier = pre_barrier
        self._pre_barrier_timeout = to_seconds("pre_barrier_timeout", pre_barrier_timeout)
        self._fast_rendezvous = fast_rendezvous
        self._init_sync = init_sync
        self._ddp_kwargs["init_sync"] = False  # torch's own, which ours replaces
        self._watch: StartWatch | None = None

    @override
    def _configure_launcher(self) -> None:
        if suit_to_its_trainer(self):
            return self._configure_launcher()
        Patch.DDP_WRAPPER.check([self])  # now of the package whose Trainer this is
        super()._configure_launcher()

    @override
    def load_checkpoint(self, checkpoint_path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        if self.lightning_module is None or args or checksum_in_name(str(checkpoint_path)) is None:
            return super().load_checkpoint(checkpoint_path, *args, **kwargs)
        return ReadingIO.of(self.lightning_module.trainer).load_checkpoint(checkpoint_path, **kwargs)

    # The process group

    @override
    def setup_distributed(self) -> None:
        environment = self.cluster_environment
        if dist.is_initialized() or environment is None:
            super().setup_distributed()
            return
        if self._pre_barrier:
            self.set_world_ranks()
            address = environment.main_address, environment.main_port
            launch = LaunchVariables.of(self.global_rank, self.world_size, *address)
            timeout = self._pre_barrier_timeout
            if prefix := meet(launch, timeout, fast=self._fast_rendezvous, setting="pre_barrier_timeout"):
                self._watch = StartWatch(launch, prefix, timeout)
        # No lazy connections here: the user's code may talk to any rank through this group.
        with rank_as_sequence_number(self._fast_rendezvous):
            if self._pre_barrier:
                self._set_up_group_in_time()
            else:
                super().setup_distributed()

    def _set_up_group_in_time(self) -> None:
        """In a thread that we can abandon: torch's timeout would also bind every later collective, and may not fire."""
        set_up, watch, caller = super().setup_distributed, self._watch, threading.get_ident()

        def attempt() -> None:
            if watch:
                watch.thread_id = threading.get_ident()
            if self.accelerator is not None:
                self.accelerator.setup_device(self.root_device)  # each thread has its own current device
            set_up()
            if watch:
                watch.thread_id = caller

        try:
            BackgroundCall(attempt).wait(time.monotonic() + self._pre_barrier_timeout).result()
        except Overdue:
            stalled = (watch and watch.stalled()) or "No rank is held up outside torch.distributed."
            self._end_watch()
            raise PreBarrierTimeout(
                f"All {self.world_size} ranks passed the pre-barrier, but rank {self.global_rank} could not set up the "
                f"{self._get_process_group_backend()} group within {self._pre_barrier_timeout:g} s. {stalled}\n"
                "Check the ranks' logs and their devices, or raise pre_barrier_timeout."
            ) from None

    # Ranks that stall in the program's hooks

    @override
    def barrier(self, *args: Any, **kwargs: Any) -> None:
        with self._naming_the_stalled():
            super().barrier(*args, **kwargs)

    @override
    def on_exception(self, exception: BaseException) -> None:
        self._end_watch()
        super().on_exception(exception)

    @contextmanager
    def _naming_the_stalled(self) -> Iterator[None]:
        """Only once DDP's own timeout has fired: one rank may well take long to download or to tokenise."""
        began = time.monotonic()
        try:
            yield
        except RuntimeError as error:
            limit_s = (self._timeout or dist.default_pg_timeout).total_seconds()
            watch = self._end_watch()
            if not (watch and time.monotonic() - began >= limit_s and (stalled := watch.stalled())):
                raise
            raise PreBarrierTimeout(
                f"Rank {self.global_rank} has waited {limit_s:g} s for the set-up of others. {stalled}\n"
                "Check the ranks' logs, or raise the strategy's timeout."
            ) from error

    def _end_watch(self) -> StartWatch | None:
        watch, self._watch = self._watch, None
        if watch:
            watch.close()
        return watch

    # The initial sync

    @override
    def setup(self, trainer: Trainer) -> None:
        with self._naming_the_stalled():
            self._set_up(trainer)
        self._end_watch()

    def _set_up(self, trainer: Trainer) -> None:
        if trainer.state.fn == TrainerFn.FITTING or self.accelerator is None or self.model is None:
            super().setup(trainer)
            return
        # Outside `fit` DDPStrategy broadcasts the whole model, with no hook to prevent it. These are its other steps.
        self.accelerator.setup(trainer)
        self.precision_plugin.convert_module(self.model)
        self.model_to_device()
        self._sync(self.model, getattr(self.model, "_ddp_params_and_buffers_to_ignore", ()), None, buffers=True)
        self.setup_precision_plugin()

    @override
    def _setup_model(self, model: Module) -> DistributedDataParallel:
        wrapper = super()._setup_model(model)
        options = self._ddp_kwargs
        buffers = options.get("broadcast_buffers") is not False or options.get("forward_sync_buffers") is not None
        self._sync(model, wrapper.parameters_to_ignore, wrapper.process_group, buffers=buffers)
        _trained.add(model)
        return wrapper

    def _sync(self, model: Module, ignored: Container[str], group: dist.ProcessGroup | None, *, buffers: bool) -> None:
        named = [*model.named_parameters(), *(model.named_buffers() if buffers else ())]
        mode: InitSync = "auto" if self._init_sync is False and model in _trained else self._init_sync
        report = sync_from_rank_zero({name: tensor for name, tensor in named if name not in ignored}, mode, group)
        if self.is_global_zero and self.lightning_module is not None:
            _record(self.lightning_module.trainer, mode, report)


def _record(trainer: Trainer, mode: InitSync, report: SyncReport) -> None:
    """DDP needs no folder of its own, so a root that cannot hold the event must not end the run."""
    if "://" in trainer.default_root_dir:
        return
    try:
        events = EventLog.create(trainer.default_root_dir)
    except ConfigurationError as error:
        say(f"{error} The run goes on without it.")
        return
    details = {"mode": mode, "bytes": report.bytes, "to": report.receivers}
    events.write("init_sync", replica=0, incarnation=0, step=trainer.global_step, **details)


def sync_from_rank_zero(tensors: Mapping[str, Tensor], mode: InitSync, group: dist.ProcessGroup | None) -> SyncReport:
    """Every rank of `group` calls it, and all get the same report or the same `InitMismatch`."""
    own = _describe(tensors)
    # One digest for each rank comes first: the full lists grow with ranks times tensors.
    if len(set(_gather(hashlib.sha256(repr(own).encode()).hexdigest(), group))) > 1:
        prints = _gather(own, group)
    elif mode is True:
        prints = [own] * dist.get_world_size(group)
    else:
        return SyncReport(0, [])
    needs = {rank: set(names) for rank, names in plan_sync(dict(enumerate(prints)), 0, mode).items()}
    sent = 0
    for name in prints[0]:
        receivers = [rank for rank, names in needs.items() if name in names]
        if receivers and tensors[name].numel():
            _send(tensors[name].detach(), receivers, group)
            sent += tensors[name].nbytes * len(receivers)
    return SyncReport(sent, sorted(needs))


def _describe(tensors: Mapping[str, Tensor]) -> Fingerprints:
    prints: Fingerprints = {}
    gradients = 0
    for name, tensor in tensors.items():
        layout, digest = fingerprints({name: tensor.detach().cpu()})[name]
        if tensor.requires_grad:
            # DDP matches gradients by position and memory order, and checks those only when it syncs by itself.
            layout += f" (gradient {gradients}, strides {tensor.stride()})"
            gradients += 1
        prints[name] = layout, digest
    return prints


def _gather(value: T, group: dist.ProcessGroup | None) -> list[T]:
    values: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def _send(tensor: Tensor, receivers: list[int], group: dist.ProcessGroup | None) -> None:
    rank = dist.get_rank(group)
    if rank != 0 and rank not in receivers:
        return
    # Gloo's send and recv take CPU memory only.
    staged = (tensor.cpu() if dist.get_backend(group) == "gloo" else tensor).contiguous()
    payload = bytes_of(staged)
    if len(receivers) == dist.get_world_size(group) - 1:
        dist.broadcast(payload, group=group, group_src=0)
    elif rank == 0:
        for receiver in receivers:
            dist.send(payload, group=group, group_dst=receiver)
    else:
        dist.recv(payload, group=group, group_src=0)
    if rank != 0 and payload.data_ptr() != tensor.data_ptr():
        tensor.copy_(payload.view(tensor.dtype).view(tensor.shape))
