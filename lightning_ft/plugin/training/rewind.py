"""Takes a trainer back to the start of a step, or of another phase, that has been lost."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import is_dataclass
from typing import Any, Protocol

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, ProgressBar
from lightning.pytorch.loops.loop import _Loop
from torch import Tensor
from torch.nn import Parameter

from lightning_ft.attributes.copy_on_write import CopyOnWrite
from lightning_ft.attributes.records import Record
from lightning_ft.attributes.tensors import copies_of, digests_of
from lightning_ft.attributes.undo import Undo, refill
from lightning_ft.codec.readback import Readback
from lightning_ft.codec.shards import is_sharded, local_of, with_local
from lightning_ft.engine.interfaces import Phase
from lightning_ft.engine.phases import Phases
from lightning_ft.engine.policy import Policy, Trait
from lightning_ft.plugin.accessors import callbacks_of, weights_of
from lightning_ft.plugin.metrics.logged_values import SharedResults
from lightning_ft.plugin.state.own_state import OwnState
from lightning_ft.plugin.training.buffers import StepBuffers
from lightning_ft.plugin.training.feed import TrainingFeed
from lightning_ft.plugin.training.optimizers import Moments, optimizers_in, remember_bindings
from lightning_ft.plugin.training.watch import Copies, StepWatch
from lightning_ft.transport.digests import digest

_Steps = list[Callable[[], object]]


class _Stepper(Protocol):
    feed: TrainingFeed
    phases: Phases
    watch: StepWatch

    @property
    def is_manual(self) -> bool: ...

    def forget_step(self) -> None: ...


class Rewinder:
    """The engine's `Rewindable`. It copies weights only if they are known to change before the phase is closed."""

    def __init__(self, trainer: Trainer, state: OwnState, policy: Policy, stepper: _Stepper) -> None:
        self._trainer = trainer
        self._state = state
        self._policy = policy
        self._stepper = stepper
        self._saved_progress: list[dict[str, Any]] = []
        self._steps: _Steps = []
        self._copies: Copies | None = None
        """None unless the mark is full."""
        self._versions: dict[str, tuple[int, int]] = {}

    def mark(self, phase: Phase, *, fully: bool) -> None:
        self._saved_progress = list(map(dict.copy, self._progress))
        self._steps, self._copies = [], None
        if fully:
            self._mark_attributes(phase)
            self._steps += self._remember_trainer(phase, self._trainer.lightning_module.parameters())
            if phase is Phase.STEP and self._updates_in_step:
                self._mark_optimizers()
            else:
                by_value = phase is not Phase.STEP or self._stepper.phases.is_watched
                moments = Moments(self._trainer, by_value=by_value)
                self._steps.append(functools.partial(self._undo_moments, moments, phase))
        if phase is Phase.STEP:
            self._stepper.feed.mark(keeps=fully)
            self._stepper.watch.step_begins(self._copies or {})

    def unmark(self) -> None:
        self._state.tensors.changed |= self._written()
        self._steps, self._copies, self._versions = [], None, {}
        self._stepper.watch.step_ends()
        self._stepper.feed.unmark()

    def rewind(self) -> None:
        trainer, module = self._trainer, self._trainer.lightning_module
        updates = trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.total
        if updates.ready > updates.completed:
            trainer.profiler.stop("optimizer_step")  # type: ignore[attr-defined]
        self._stepper.forget_step()
        self._state.look(thorough=True)
        for attributes, saved in zip(self._progress, self._saved_progress, strict=True):
            attributes.update(saved)
        for step in self._steps:
            step()
        module._current_fx_name, trainer.training = None, True
        if not self._stepper.is_manual:
            module.zero_grad()
        self._stepper.feed.rewind()
        if name := self._unsaved_change():
            self._policy.note(Trait.INEXACT, f"a step was done again, and may have changed {name} the first time")
        self.unmark()

    def remember(self, phase: Phase) -> Callable[[], bool]:
        trainer, module = self._trainer, self._trainer.lightning_module
        weights = weights_of([module, *callbacks_of(trainer)])
        progress, copies, before = list(map(dict.copy, self._progress)), CopyOnWrite(weights), digest(weights)
        self._stepper.watch.look_between_batches()
        steps = [self._state.tracker.remember(), *self._remember_trainer(phase, weights)]
        moments = Moments(trainer, by_value=True)

        def go_back() -> bool:
            self._state.look(thorough=True)
            for attributes, saved in zip(self._progress, progress, strict=True):
                attributes.update(saved)
            for step in (*steps, copies.undo):
                step()
            module._current_fx_name, trainer.training = None, True
            return moments.undo() and digest(weights) == before

        return go_back

    def look(self, *, thorough: bool) -> Mapping[str, Record]:
        state, policy = self._state, self._policy
        state.look(thorough=thorough)
        if thorough:
            news = state.tensors.review(state.untrained()) & state.weights().keys()
            if news and not self._stepper.phases.is_young:
                policy.note(Trait.CHANGES, f"{min(news)} changes now and then, though no optimizer has it")
            if state.unsavable:
                policy.note(Trait.INEXACT, f"{state.unsavable}, whose state cannot be saved")
        if drawn := state.drawn:
            policy.note(Trait.RANKED, f"loading a batch draws from {drawn[0]}")
        return state.records

    def matters(self, attribute: str) -> bool:
        return self._state.matters(attribute)

    def is_pooled(self, attribute: str) -> bool:
        return self._state.is_pooled(attribute)

    def bookmarks(self) -> list[Any]:
        return self._stepper.feed.bookmarks

    @functools.cached_property
    def _progress(self) -> list[dict[str, Any]]:
        """The `vars` of objects whose attributes are only ever replaced, so that a shallow copy keeps them."""
        return list(map(vars, (*_loops_and_counters(self._trainer.fit_loop), self._trainer._logger_connector)))

    @property
    def _updates_in_step(self) -> bool:
        return self._stepper.is_manual or Trait.LATE in self._policy.traits

    def _written(self) -> set[str]:
        """The weights that the step has written to so far, as far as their version counters tell."""
        now = _versions_of(self._state.weights()) if self._versions else {}
        return {name for name, version in now.items() if self._versions.get(name) != version}

    def _mark_attributes(self, phase: Phase) -> None:
        state, phases, module = self._state, self._stepper.phases, self._trainer.lightning_module
        state.look(thorough=phases.is_watched)
        self._steps.append(state.tracker.remember())
        self._steps.append(functools.partial(StepBuffers(module).rewind, {}))
        is_first = phase is Phase.STEP and not phases.steps
        tensors = state.everything() if is_first or state.tensors.changed or phase is not Phase.STEP else {}
        self._copies = copies_of(tensors, state.tensors.changed, recurs=True)
        if phase is Phase.VALIDATION:
            self._steps.append(functools.partial(self._undo_writes, CopyOnWrite(module.parameters())))
        elif is_first or phase is not Phase.STEP:
            names = tensors.keys() - (() if is_first else state.untrained().keys()) - self._copies.keys()
            self._copies |= copies_of(tensors, names)
        self._steps += self._copies.values()
        if phase is Phase.STEP and not self._updates_in_step:
            self._versions = _versions_of(state.weights())

    def _undo_writes(self, weights: CopyOnWrite) -> None:
        if not weights.undo():
            self._policy.note(Trait.INEXACT, "a validation was done again, and its steps had changed weights before")

    def _undo_moments(self, moments: Moments, phase: Phase) -> None:
        if not moments.undo():
            self._policy.note(Trait.INEXACT, f"{phase.value} had written to an optimizer's state, and ran again")

    def _remember_trainer(self, phase: Phase, weights: Iterable[Tensor]) -> _Steps:
        trainer, module, stepper = self._trainer, self._trainer.lightning_module, self._stepper
        connector, loop = trainer._logger_connector, trainer.fit_loop.epoch_loop
        metrics = connector._callback_metrics, connector._logged_metrics, connector._progress_bar_metrics
        steps: _Steps = [functools.partial(refill, each, dict(each)) for each in metrics]
        steps += [r.remember() for r in (loop._results, loop.val_loop._results) if isinstance(r, SharedResults)]
        steps.append(functools.partial(setattr, trainer, "should_stop", trainer.should_stop))
        steps.append(functools.partial(setattr, stepper, "feed", stepper.feed))
        modes = [(part, part.training) for part in module.modules()]
        flags = [(p, p.requires_grad) for p in module.parameters()]
        steps.append(functools.partial(_set_modes, modes, flags))

        callbacks = [c for c in callbacks_of(trainer) if not isinstance(c, ProgressBar) and not _is_ours(c)]
        owners: list[object] = [c for c in callbacks if isinstance(c, EarlyStopping | ModelCheckpoint)]
        if phase is not Phase.STEP:
            owners = [module, *callbacks, loop.val_loop._seen_batches_per_dataloader]
        owners += [{"groups": optimizer.param_groups} for optimizer in optimizers_in(trainer)]
        owners += [part for config in trainer.lr_scheduler_configs for part in _schedulers_in(config.scheduler)]
        return [*steps, remember_bindings(trainer), Undo(owners, besides=weights, recurs=phase is Phase.STEP)]

    def _mark_optimizers(self) -> None:
        trainer, module = self._trainer, self._trainer.lightning_module
        owners: list[object] = [{"state": each.state, "groups": each.param_groups} for each in optimizers_in(trainer)]
        if (scaler := getattr(trainer.precision_plugin, "scaler", None)) is not None:
            owners.append(scaler)
        self._steps.append(Undo(owners, recurs=self._stepper.phases.is_whole))
        if self._stepper.is_manual:
            self._steps.append(_remember_gradients(module.parameters(), recurs=self._stepper.phases.is_whole))
            self._steps.append(functools.partial(setattr, module, "_param_requires_grad_state", {}))

    def _unsaved_change(self) -> str | None:
        """Something that changes, and that the mark has no copy of."""
        state = self._state
        if self._copies is None:
            return min(state.tracker.changed | state.tensors.changed, default=None)
        if written := self._written() - self._copies.keys():
            return min(written)
        unsaved = {name: tensor for name, tensor in state.untrained().items() if name not in self._copies}
        reviewed = state.tensors.digests
        if first := self._stepper.watch.first_digests:
            weights = state.weights()
            trained = sorted((weights.keys() & first.keys()) - state.untrained().keys())
            unsaved |= {name: weights[name] for name in trained}
            reviewed = reviewed | {name: first[name] for name in trained}
        return next((name for name, now in digests_of(unsaved).items() if reviewed.get(name, now) != now), None)


def _loops_and_counters(part: object) -> Iterator[object]:
    yield part
    for value in vars(part).values():
        is_counter = is_dataclass(value) and type(value).__module__.endswith("loops.progress")
        if is_counter or isinstance(value, _Loop):
            yield from _loops_and_counters(value)


def _versions_of(tensors: Mapping[str, Tensor]) -> dict[str, tuple[int, int]]:
    return {name: (local_of(tensor).data_ptr(), tensor._version) for name, tensor in tensors.items()}


def _schedulers_in(scheduler: object) -> Iterator[object]:
    yield scheduler
    for inner in getattr(scheduler, "_schedulers", ()):
        yield from _schedulers_in(inner)


def _is_ours(callback: object) -> bool:
    return type(callback).__module__.startswith("lightning_ft.")


def _set_modes(modes: list[tuple[Any, bool]], flags: list[tuple[Parameter, bool]]) -> None:
    for part, training in modes:
        part.training = training
    for parameter, requires_grad in flags:
        parameter.requires_grad_(requires_grad)


def _remember_gradients(parameters: Iterable[Parameter], *, recurs: bool) -> Callable[[], None]:
    readback = Readback(recurs=recurs)

    def keep(gradient: Tensor) -> Tensor:
        return readback.start(gradient) if gradient.is_cuda else gradient.clone()

    gradients = [(p, None if p.grad is None else keep(local_of(p.grad))) for p in parameters]

    def restore() -> None:
        readback.wait()
        for parameter, gradient in gradients:
            parameter.grad = None  # first, to make room
            if gradient is not None:
                own = gradient.to(parameter.device)
                parameter.grad = with_local(parameter, own) if is_sharded(parameter) else own

    return restore
