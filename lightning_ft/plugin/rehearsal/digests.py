"""What a rehearsal compares: a digest of each weight, buffer, learning rate and item of an optimizer's state."""

from collections.abc import Iterator, Mapping
from numbers import Real

from lightning.pytorch import Trainer
from torch import Tensor

from lightning_ft.plugin.sharding import fsdp
from lightning_ft.transport.digests import digest, fingerprint

Digests = dict[str, str]


def digests_of(trainer: Trainer) -> tuple[Digests, Digests, Digests]:
    """A `Record`'s weights, others and caches. No `state_dict` is called, since its hooks may change things."""
    fsdp.reshard(trainer)
    module, others, caches = trainer.lightning_module, {}, {}
    for name, buffer in module.named_buffers():
        path, _, attribute = name.rpartition(".")
        if attribute in module.get_submodule(path)._non_persistent_buffers_set:
            caches[f"buffer {name} {list(buffer.shape)}"] = _digest(buffer)
        else:
            others[f"buffer {name}"] = _digest(buffer)
    others |= {name: _digest(value) for name, value in _optimizers_state(trainer)}
    return {name: _digest(parameter) for name, parameter in module.named_parameters()}, others, caches


def _optimizers_state(trainer: Trainer) -> Iterator[tuple[str, object]]:
    parameters = dict(trainer.lightning_module.named_parameters())
    for number, optimizer in enumerate(trainer.optimizers):
        for index, group in enumerate(optimizer.param_groups):
            yield f"optimizer {number}'s lr of group {index}", group.get("lr")
        for name, parameter in parameters.items():
            for key, value in optimizer.state.get(parameter, {}).items():
                yield f"optimizer {number}'s {key} of {name}", value
    if scale := trainer.precision_plugin.state_dict().get("scale"):
        yield "the loss scale", scale


def _digest(value: object) -> str:
    """By value, since a heal may turn a tuple into a list, or NumPy's number into Python's."""
    if isinstance(value, Tensor):
        return digest([value.detach()])
    if isinstance(value, Real):
        return float(value).hex()
    if isinstance(value, Mapping):
        return str({key: _digest(item) for key, item in value.items()})
    return str([_digest(item) for item in value]) if isinstance(value, list | tuple) else str(fingerprint(value))
