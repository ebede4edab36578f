"""Lightning's training loops, with a boundary before each step and a commit inside it."""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from lightning.fabric.utilities.data import _set_sampler_epoch
from lightning.pytorch.loops import _FitLoop, _TrainingEpochLoop
from lightning.pytorch.loops.optimization import _AutomaticOptimization, _ManualOptimization
from lightning.pytorch.loops.optimization.automatic import Closure, ClosureResult
from lightning.pytorch.trainer import call
from torch.optim import Optimizer
from typing_extensions import override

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
    Patch.EVALUATION_LOOP.replace(trainable.with_agreed_buffers()(loop.val_loop.run), on=loop.val_loop, name="run")
    loop._results = trainable.results


class _Fit(_FitLoop):
    fitting: Fitting

    @override
    def setup_data(self) -> None:
        self._combined_loader_states_to_load = []  # They are one rank's; ours are kept for each slot.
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
        checkpointer.epoch_starts.append((self.trainer.current_epoch, self.trainer.global_step))
        checkpointer.begin_epoch(super().on_advance_start)

    @override
    def on_advance_end(self) -> None:
        trainable, when = self.fitting.trainable, f"the end of epoch {self.trainer.current_epoch}"
        trainable.end_epoch()
        trainable.results.agree_on_hook_values(when)
        self.fitting.seeds.reseed("epoch end", self.trainer.current_epoch)
        with _after_module_hook("on_train_epoch_end", lambda: trainable.results.agree_on_hook_values(when)):
            super().on_advance_end()

    @override
    def on_run_end(self) -> None:
        self.fitting.seeds.reseed("train end")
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

    @override
    def advance(self, data_fetcher: Any) -> None:
        trainable = self.fitting.trainable
        if not trainable.step.window:
            self.fitting.between_steps()
        trainable.expects_own_batch = True
        super().advance(trainable.feed)  # type: ignore[arg-type]

    @override
    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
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


def _after_module_hook(name: str, action: Callable[[], None]) -> AbstractContextManager[None]:
    """Lightning offers no hook between the module's `on_train_epoch_end` and the callbacks that monitor its values."""
    stock = call._call_lightning_module_hook

    def call_hook(trainer: Any, hook_name: str, *args: Any, **kwargs: Any) -> Any:
        output = stock(trainer, hook_name, *args, **kwargs)
        if hook_name == name:
            action()
        return output

    return Patch.MODULE_HOOK.replaced(call_hook)
