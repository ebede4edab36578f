"""The arguments of `DDPStrategy` and of torch's wrapper, so that a program need change only the strategy's class."""

from typing import Any

from lightning_ft.errors import ConfigurationError

START_METHODS = {"popen": "script", "forkserver": "spawn"}


def check_ddp_arguments(
    *,
    timeout: Any = None,
    static_graph: bool = False,
    gradient_as_bucket_view: bool = False,
    bucket_cap_mb: float | None = None,
    bucket_cap_mb_list: list[float] | None = None,
    batched_grad_copy: bool = False,
    check_reduction: bool = False,
    skip_all_reduce_unused_params: bool = False,
    output_device: Any = None,
    dim: int = 0,
    broadcast_buffers: bool | None = True,
    forward_sync_buffers: bool | None = None,
    ddp_comm_state: Any = None,
    ddp_comm_hook: Any = None,
    ddp_comm_wrapper: Any = None,
    model_averaging_period: int | None = None,
) -> None:
    """Those that only tune DDP have no effect. Those that change its result are refused."""
    for name, value in {"broadcast_buffers": broadcast_buffers, "forward_sync_buffers": forward_sync_buffers}.items():
        if value is not None and not value:
            raise ConfigurationError(
                f"{name}=False gives each rank buffers of its own, and here they follow rank 0's, so that a lost "
                "replica loses none. Leave it out, and keep what has to differ in plain attributes."
            )
    hooks = {"ddp_comm_hook": ddp_comm_hook, "ddp_comm_wrapper": ddp_comm_wrapper, "ddp_comm_state": ddp_comm_state}
    for name, given in (hooks | {"model_averaging_period": model_averaging_period}).items():
        if given is not None:
            raise ConfigurationError(
                f"{name} changes how DDP reduces gradients, and FaultTolerantStrategy reduces them itself, exactly. "
                "Leave it out."
            )
