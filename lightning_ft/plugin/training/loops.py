"""Lightning's training loops, with a boundary before each step and a commit inside it."""

import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from lightning.fabric.utilities.data import _set_sampler_epoch
from lightning.pytorch.loops import _FitLoop, _TrainingEpochLoop
from lightning.pytorch.loops.optimization import _AutomaticOptimization, _ManualOptimization
from lightning.pytorch.loops.optimization.automatic import Closure, ClosureResult
from lightning.pytorch.trainer import call
from torch.optim import Optimizer
from typing_extensions import override

from lightning_ft.engine.interfaces import Phase
from lightning_ft.errors import ConfigurationError
from lightning_ft.plugin.loaders import take_sources
from lightning_ft.plugin.patches import Patch
from lightning_ft.plugin.training.fitting import Fitting
from lightning_ft.plugin.training.trainable import LightningTrainable


def install(fit_loop: _FitLoop, fitting: Fitting) -> None:
    loop, trainable = fit_loop.epoch_loop, fitting.trainable
    Patch.FIT_LOOP.change_class(fit_loop, _Fit, fitting=fitting)
    Patch.EPOCH_LOOP.change_class(loop, _Epoch, fitting=fitting)
    Patch.AUTOMATIC.change_class(loop.automatic_optimization, _Automatic, trainable=trainable)
    Patch.MANUAL.change_class(loop.manual_optimization, _Manual, trainable=trainable)
    Patch.EVALUATION_LOOP.replace(fitting.validating()(loop.val_loop.run), on=loop.val_loop, name="run")
    loop._results = trainable.results
    Patch.MODULE_HOOK.replace(functools.partial(_call_module_hook, fitting, call._call_lightning_module_hook))


class _Fit(_FitLoop):
    fitting: Fitting

    @property
    @override
    def done(self) -> bool:
        return self.fitting.checkpointer.entry not in (Phase.VALIDATION, Phase.EPOCH_END) and super().done

    @override
    def setup_data(self) -> None:
        self._combined_loader_states_to_load = []  # They are one rank's; ours are kept for each slot.
        if self._combined_loader is not None and self._should_reload_train_dl:
            self.fitting.checkpointer.reloads.note()
        super().setup_data()
        if self._combined_loader is not None and (sources := take_sources(self._combined_loader)):
            self.fitting.use_loaders(self._combined_loader, sources)

    @override
    def run(self) -> None:
        self.fitting.before_loops()
        super().run()
        self.fitting.after_loops()

    @override
    def reset(self) -> None:
        super().reset()
        self.fitting.seeds.reseed("train start")

    @override
    def on_run_start(self) -> None:
        trainer, val_loop = self.trainer, self.epoch_loop.val_loop
        if trainer.enable_validation and trainer.val_dataloaders is None and not val_loop._data_source.is_module():
            # Lightning may leave these for a later epoch, and what is refused has to be before the first update.
            trainer.validating = True
            val_loop.setup_data()
            trainer.training = True
        with self.fitting.checkpointer.start_edits.watching():
            super().on_run_start()
        self.fitting.start()

    @override
    def on_advance_start(self) -> None:
        checkpointer = self.fitting.checkpointer
        if checkpointer.in_epoch:
            for loader in self._combined_loader.flattened if self._combined_loader is not None else ():
                _set_sampler_epoch(loader, self.trainer.current_epoch)
            return
        self.fitting.repeat(self._begin_epoch)
        checkpointer.epoch_starts.append((self.trainer.current_epoch, self.trainer.global_step))

    def _begin_epoch(self) -> None:
        fitting, start_hooks = self.fitting, super().on_advance_start

        def start() -> None:
            start_hooks()
            fitting.collectives.share_records()

        fitting.begin(Phase.EPOCH_START)
        fitting.checkpointer.begin_epoch(start)
        fitting.trainable.step.confirm()
        fitting.trainable.own_state.look(thorough=True)  # A step may set back what these hooks have set.

    @override
    def on_advance_end(self) -> None:
        self.fitting.trainable.end_epoch()
        self.fitting.repeat(self._end_epoch)

    def _end_epoch(self) -> None:
        self.fitting.begin(Phase.EPOCH_END)
        self.fitting.trainable.results.agree_on_hook_values(f"the end of epoch {self.trainer.current_epoch}")
        self.fitting.seeds.reseed("epoch end", self.trainer.current_epoch)
        super().on_advance_end()

    @override
    def on_run_end(self) -> None:
        self.fitting.seeds.reseed("train end")
        self.fitting.engine.begin_last_hooks()
        super().on_run_end()
        self.fitting.engine.finish()

    @override
    def on_save_checkpoint(self) -> dict[str, Any]:
        # Lightning would ask the loaders for states, which are not where we read from.
        return {}


class _Epoch(_TrainingEpochLoop):
    fitting: Fitting

    @override
    def reset(self) -> None:
        checkpointer = self.fitting.checkpointer
        if not checkpointer.in_epoch:
            super().reset()
        checkpointer.in_epoch = False

    @override
    def on_run_start(self, data_fetcher: Any) -> None:
        """Lightning's fetcher is not used."""

    @property
    @override
    def done(self) -> bool:
        entry = self.fitting.checkpointer.entry
        return entry is Phase.EPOCH_END or (entry is not Phase.VALIDATION and super().done)

    @override
    def run(self, data_fetcher: Any) -> None:
        run_epoch = super().run

        def run_and_close() -> None:
            run_epoch(data_fetcher)
            self.fitting.trainable.step.confirm()  # The epoch may have ended within a step.

        with self.fitting.timing_steps():
            self.fitting.repeat(run_and_close)

    @override
    def advance(self, data_fetcher: Any) -> None:
        trainable = self.fitting.trainable
        if self.fitting.checkpointer.entry is Phase.VALIDATION:
            return
        if trainable.phases.current is None:
            self.fitting.between_steps()
        trainable.before_batch()
        super().advance(trainable.feed)  # type: ignore[arg-type]

    def _broadcast_sigterm_tensor(self) -> None:
        """Signals are the supervisor's."""

    @override
    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        if self.fitting.checkpointer.entry is Phase.VALIDATION:
            return True
        due = super()._should_check_val_fx(data_fetcher)
        by_the_clock = getattr(self.trainer, "_val_check_time_interval", None) is not None
        return self.fitting.collectives.broadcast(due, 0) if by_the_clock else due


class _Automatic(_AutomaticOptimization):
    trainable: LightningTrainable

    @override
    def _make_closure(self, kwargs: OrderedDict[str, Any], optimizer: Optimizer, batch_idx: int) -> Closure:
        """The commit is part of the closure, so no `optimizer_step` of the user's can go round it."""
        closure = super()._make_closure(kwargs, optimizer, batch_idx)
        forward_and_backward, called = closure.closure, False

        def fault_tolerant(*args: Any, **kwargs: Any) -> ClosureResult:
            nonlocal called
            if called:
                raise ConfigurationError(
                    f"{type(optimizer).__name__} calls its closure more than once a step, and each replica would see "
                    "its own loss. Use manual optimisation, or an optimizer that calls it once."
                )
            called = True
            with self.trainable.own_batch(batch_idx):
                result = forward_and_backward(*args, **kwargs)
            if not self.trainer.fit_loop._should_accumulate():
                self.trainable.end_step()
            return result

        # A new object, since a wrapper stored on the one that it wraps would keep the batch alive in a cycle.
        outer = Closure(step_fn=closure._step_fn)
        outer.closure = fault_tolerant  # type: ignore[method-assign]
        return outer

    @override
    def _optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super()._optimizer_step(*args, **kwargs)
        self.trainable.after_optimizer_step()


class _Manual(_ManualOptimization):
    trainable: LightningTrainable

    @override
    def advance(self, kwargs: OrderedDict[str, Any]) -> None:
        with self.trainable.own_batch(self.trainer.fit_loop.batch_idx):
            super().advance(kwargs)
        self.trainable.end_step()

    @override
    def _on_after_step(self) -> None:
        super()._on_after_step()
        self.trainable.after_manual_update()


def _call_module_hook(
    fitting: Fitting, stock: Callable[..., Any], trainer: Any, hook_name: str, *args: Any, **kwargs: Any
) -> Any:
    """Lightning offers no hook between the module's last ones and the loggers and callbacks that use their values."""
    output, trainable = stock(trainer, hook_name, *args, **kwargs), fitting.trainable
    if trainer is not fitting.collectives.trainer:
        return output
    if hook_name == "on_train_batch_end":
        trainable.after_batch()
    elif hook_name == "on_train_epoch_end":
        trainable.results.agree_on_hook_values(f"the end of epoch {trainer.current_epoch}")
        trainable.step.confirm()
    return output
