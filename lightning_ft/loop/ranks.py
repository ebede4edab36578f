"""The ranks that the user's program sees outside `fit`, where no replica answers for them."""

import os

from lightning.pytorch.plugins.environments import ClusterEnvironment, LightningEnvironment


def ranks_of(
    environment: ClusterEnvironment | None, devices: int, num_nodes: int, has_coordinator: bool
) -> tuple[int, int]:
    """The supervisor's node rank and local rank. Bad variables count as 0 here, and are reported at the launch."""
    if environment is None:
        return 0, 0
    try:
        node, local = environment.node_rank(), environment.local_rank()
        if type(environment) is LightningEnvironment and not {"NODE_RANK", "GROUP_RANK"} & os.environ.keys():
            node = int(os.environ.get("JOB_COMPLETION_INDEX", 0)) if num_nodes > 1 or has_coordinator else 0
    except (KeyError, ValueError):
        return 0, 0
    return node, local if 0 <= local < devices else 0
