"""Lightning's training loops, with a boundary before each step and a commit inside it."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
from lightning_ft.plugin.training.fitting import Fitting


def take_over(fit_loop: _FitLoop, fitting: Fitting) -> None:
    """Changes the loops' classes in place, which keeps their limits and progress."""
    epoch_loop = fit_loop.epoch_loop
    for loop, kind in (
        (fit_loop, _Fit),
        (epoch_loop, _Epoch),
        (epoch_loop.automatic_optimization, _Automatic),
        (epoch_loop.manual_optimization, _Manual),
    ):
        loop.__class__ = kind
        vars(loop)["fitting"] = fitting
    epoch_loop._results = fitting.results
    vars(epoch_loop.val_loop)["run"] = fitting.steps.with_agreed_buffers()(epoch_loop.val_loop.run)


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
        self.fitting.context.reseed("train start")

    @override
    def on_run_start(self) -> None:
        with self.fitting.start_edits.watching():
            super().on_run_start()
        self.fitting.start()

    @override
    def on_advance_start(self) -> None:
        restorer = self.fitting.restorer
        if restorer.in_epoch:
            for loader in self._combined_loader.flattened if self._combined_loader is not None else ():
                _set_sampler_epoch(loader, self.trainer.current_epoch)
            return
        restorer.epoch_starts.append((self.trainer.current_epoch, self.trainer.global_step))
        restorer.begin_epoch(super().on_advance_start)

    @override
    def on_advance_end(self) -> None:
        fitting, when = self.fitting, f"the end of epoch {self.trainer.current_epoch}"
        fitting.steps.end_epoch()
        fitting.results.agree_on_hook_values(when)
        fitting.context.reseed("epoch end", self.trainer.current_epoch)
        with _after_module_hook("on_train_epoch_end", lambda: fitting.results.agree_on_hook_values(when)):
            super().on_advance_end()

    @override
    def on_run_end(self) -> None:
        self.fitting.context.reseed("train end")
        super().on_run_end()
        self.fitting.finish()

    @override
    def on_save_checkpoint(self) -> dict[str, Any]:
        # Lightning would ask the loaders for states, which are not where we read from.
        return {}


class _Epoch(_TrainingEpochLoop):
    fitting: Fitting

    @override
    def reset(self) -> None:
        restorer = self.fitting.restorer
        if not restorer.in_epoch:
            super().reset()
        restorer.in_epoch = False

    @override
    def on_run_start(self, data_fetcher: Any) -> None:
        """Lightning's fetcher is not used."""

    @override
    def advance(self, data_fetcher: Any) -> None:
        if not self.fitting.steps.window:
            self.fitting.between_steps()
        self.fitting.steps.expects_own_batch = True
        super().advance(self.fitting.steps.feed)  # type: ignore[arg-type]

    @override
    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        due = super()._should_check_val_fx(data_fetcher)
        by_the_clock = getattr(self.trainer, "_val_check_time_interval", None) is not None
        return self.fitting.collectives.broadcast(due, 0) if by_the_clock else due


class _Automatic(_AutomaticOptimization):
    fitting: Fitting

    @override
    def _make_closure(self, kwargs: OrderedDict[str, Any], optimizer: Optimizer, batch_idx: int) -> Closure:
        """The commit is part of the closure, so no `optimizer_step` of the user's can go round it."""
        closure, steps = super()._make_closure(kwargs, optimizer, batch_idx), self.fitting.steps
        forward_and_backward, called = closure.closure, False

        def fault_tolerant(*args: Any, **kwargs: Any) -> ClosureResult:
            nonlocal called
            if called:
                raise ConfigurationError(
                    f"{type(optimizer).__name__} calls its closure more than once a step, and each replica would see "
                    "its own loss. Use manual optimisation, or an optimizer that calls it once."
                )
            called = True
            with steps.own_batch(batch_idx):
                result = forward_and_backward(*args, **kwargs)
            if not self.trainer.fit_loop._should_accumulate():
                steps.commit()
            return result

        # A new object, since a wrapper stored on the one that it wraps would keep the batch alive in a cycle.
        outer = Closure(step_fn=closure._step_fn)
        outer.closure = fault_tolerant  # type: ignore[method-assign]
        return outer


class _Manual(_ManualOptimization):
    fitting: Fitting

    @override
    def advance(self, kwargs: OrderedDict[str, Any]) -> None:
        with self.fitting.steps.own_batch(self.trainer.fit_loop.batch_idx):
            super().advance(kwargs)
        self.fitting.steps.commit()

    @override
    def _on_after_step(self) -> None:
        super()._on_after_step()
        self.fitting.steps.after_manual_update()


@contextmanager
def _after_module_hook(name: str, action: Callable[[], None]) -> Iterator[None]:
    """Lightning offers no hook between the module's `on_train_epoch_end` and the callbacks that monitor its values."""
    stock = call._call_lightning_module_hook

    def call_hook(trainer: Any, hook_name: str, *args: Any, **kwargs: Any) -> Any:
        output = stock(trainer, hook_name, *args, **kwargs)
        if hook_name == name:
            action()
        return output

    call._call_lightning_module_hook = call_hook
    try:
        yield
    finally:
        call._call_lightning_module_hook = stock
