"""Which of a joiner's own tensors the state can be received straight into."""

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler, LearningRateMonitor, ProgressBar
from torch import Tensor, nn

from lightning_ft.codec import is_plain_tensor
from lightning_ft.loop.context import callbacks_of

_HOOKS = ("on_train_epoch_start", "on_save_checkpoint", "on_load_checkpoint")
_LEAVE_WEIGHTS_ALONE = (ProgressBar, LearningRateMonitor, GradientAccumulationScheduler)


def places_for_healing(trainer: Trainer) -> dict[str, Tensor]:
    """The parameters, unless code that runs while the state is restored could write to them.

    Such a write would change the received state itself, before it is loaded.
    """
    module = trainer.lightning_module
    if (
        _overrides(module, LightningModule, _HOOKS)
        or any(_overrides(c, Callback, _HOOKS) and not _is_harmless(c) for c in callbacks_of(trainer))
        or any(map(_converts_its_state, module.modules()))
    ):
        return {}
    return {name: parameter for name, parameter in module.named_parameters() if is_plain_tensor(parameter)}


def _is_harmless(callback: Callback) -> bool:
    return isinstance(callback, _LEAVE_WEIGHTS_ALONE) and type(callback).__module__.startswith("lightning.")


def _converts_its_state(part: nn.Module) -> bool:
    if part._state_dict_hooks or part._load_state_dict_pre_hooks or part._load_state_dict_post_hooks:
        return True
    methods = ("state_dict", "_save_to_state_dict", "load_state_dict", "_load_from_state_dict", "set_extra_state")
    return any(not _home_of(getattr(part, name)).startswith("torch.nn.modules.") for name in methods)


def _overrides(instance: object, base: type, names: tuple[str, ...]) -> bool:
    return any(getattr(getattr(instance, name), "__func__", None) is not getattr(base, name) for name in names)


def _home_of(method: object) -> str:
    return getattr(method, "__module__", None) or ""
