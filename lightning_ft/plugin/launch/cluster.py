"""Reads a supervisor's placement from Lightning's cluster environment."""

import os
from dataclasses import replace

from lightning.pytorch.plugins.environments import ClusterEnvironment, LightningEnvironment, SLURMEnvironment

from lightning_ft.coordinator.url import CoordinatorUrl, format_endpoint
from lightning_ft.errors import ConfigurationError
from lightning_ft.supervisor.placement import Launch, Placement, place

_EMBEDDED_RUN = "default"
_KUBERNETES_INDEX = "JOB_COMPLETION_INDEX"
_NODE_VARIABLES = ("NODE_RANK", "GROUP_RANK", _KUBERNETES_INDEX)
_MAX_DIGITS = 9


def placement_of(
    *,
    cluster_environment: ClusterEnvironment | None,
    devices: int,
    num_nodes: int,
    coordinator: str | None,
    interface: str | None,
    timeout: float = 300.0,
) -> Placement:
    """`timeout` bounds the wait for the coordinator's name to resolve."""
    environment = cluster_environment or LightningEnvironment()
    url = None if coordinator is None else CoordinatorUrl.parse(coordinator)
    if type(environment) is LightningEnvironment:
        launch = _started_by_hand(devices, num_nodes, has_coordinator=url is not None)
    else:
        launch = _started_by_launcher(environment, devices, num_nodes)
    if url is None and launch.size > launch.block_size:
        agent_hosts = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        launch = replace(launch, master=_master(environment), agent_hosts_master=agent_hosts)
    elif url is None and launch.node > 0:
        raise ConfigurationError(
            f"This process was started as number {launch.node} of several, but Trainer(devices={devices}, "
            f"num_nodes={num_nodes}) needs only one. Raise num_nodes, or pass a coordinator to have it wait as a spare."
        )
    return place(launch, url, interface, timeout)


def ranks_of(
    environment: ClusterEnvironment | None, devices: int, num_nodes: int, has_coordinator: bool
) -> tuple[int, int]:
    """The node rank and local rank outside `fit`. Bad variables count as 0 here, and are reported at the launch."""
    if environment is None:
        return 0, 0
    try:
        node, local = environment.node_rank(), environment.local_rank()
        if type(environment) is LightningEnvironment and (variable := _node_variable(num_nodes, has_coordinator)):
            node = _number(variable)
    except (KeyError, ValueError):
        return 0, 0
    return node, local if 0 <= local < devices else 0


def _node_variable(num_nodes: int, has_coordinator: bool) -> str | None:
    variable = next((name for name in _NODE_VARIABLES if os.environ.get(name, "").strip()), None)
    if variable == _KUBERNETES_INDEX and num_nodes == 1 and not has_coordinator:
        variable = None  # each pod has a run of its own, as in a sweep
    return variable


def _started_by_hand(devices: int, num_nodes: int, *, has_coordinator: bool) -> Launch:
    variable = _node_variable(num_nodes, has_coordinator)
    if variable is None and num_nodes > 1:
        raise ConfigurationError(
            f"Trainer(num_nodes={num_nodes}) needs to know which machine this is. Set NODE_RANK, from 0 to "
            f"{num_nodes - 1}, or start it with torchrun, with srun or as a Kubernetes Indexed Job."
        )
    machine = _number(variable) if variable else 0
    launch = Launch(devices * num_nodes, block_size=devices, node=machine, several_machines=num_nodes > 1)
    if "LOCAL_RANK" not in os.environ:
        return launch
    # As in Lightning, this says that the user starts one process for each device.
    local_rank = _check_local_rank(_number("LOCAL_RANK"), devices)
    return replace(launch, block_size=1, node=machine * devices + local_rank, local_rank_offset=local_rank)


def _started_by_launcher(environment: ClusterEnvironment, devices: int, num_nodes: int) -> Launch:
    size, name = devices * num_nodes, type(environment).__name__
    launch = Launch(size, block_size=devices, node=0, several_machines=num_nodes > 1)
    try:
        if not environment.creates_processes_externally:
            return replace(launch, node=environment.node_rank())
        tasks, rank, local_rank = environment.world_size(), environment.global_rank(), environment.local_rank()
        if isinstance(environment, LightningEnvironment):  # a subclass, which waits to be told its rank
            tasks, rank = size, environment.node_rank() * devices + local_rank
    except (KeyError, ValueError) as error:
        raise ConfigurationError(f"{name} lacks a variable, or one is not a number: {error}.") from None
    if tasks == 1 and num_nodes == 1:
        return launch
    if tasks < size:
        raise ConfigurationError(
            f"Trainer(devices={devices}, num_nodes={num_nodes}) needs {size} tasks, but {name} counts {tasks}. Start "
            f"{devices} on each of {num_nodes} machines (torchrun's --nproc-per-node, SLURM's --ntasks-per-node)."
        )
    distinct = isinstance(environment, SLURMEnvironment) and os.environ.get("SLURM_NNODES", "1") != "1"
    return Launch(
        size,
        block_size=1,
        node=rank,
        local_rank_offset=_check_local_rank(local_rank, devices),
        several_machines=num_nodes > 1 or distinct,
        machines_are_distinct=distinct,
    )


def _check_local_rank(local_rank: int, devices: int) -> int:
    if not 0 <= local_rank < devices:
        raise ConfigurationError(
            f"This task has local rank {local_rank}, but Trainer(devices={devices}) has no device for it. "
            "Set devices to the number of tasks on a machine."
        )
    return local_rank


def _master(environment: ClusterEnvironment) -> CoordinatorUrl:
    if type(environment) is LightningEnvironment:
        # Its defaults are this machine and a random port, where the others would never find us.
        unset = [name for name in ("MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name, "").strip()]
        if unset:
            raise ConfigurationError(
                f"The processes of this run need a place to meet. Set {' and '.join(unset)}, the same for all, to an "
                "address and a free port of machine 0, or pass FaultTolerantStrategy(coordinator=...)."
            )
    try:
        host = environment.main_address.strip().removeprefix("[").removesuffix("]")
        return CoordinatorUrl.parse(f"tcp://{format_endpoint((host, environment.main_port))}/{_EMBEDDED_RUN}")
    except (KeyError, ValueError):
        given = " and ".join(f"{name}={os.environ.get(name, '')[:100]!r}" for name in ("MASTER_ADDR", "MASTER_PORT"))
        raise ConfigurationError(f"{given}: expected a host name or IP address, and a port from 1 to 65535.") from None


def _number(variable: str) -> int:
    value = os.environ[variable].strip()
    if not value.isdecimal() or len(value) > _MAX_DIGITS:
        raise ConfigurationError(f"{variable}={value[:100]!r}: expected a whole number, 0 or more.")
    return int(value)
