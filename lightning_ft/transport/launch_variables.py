"""The variables of torch.distributed's `env://`, checked."""

import ipaddress
import os
from dataclasses import dataclass

from lightning_ft.errors import ConfigurationError

_NAMES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


@dataclass(frozen=True)
class LaunchVariables:
    rank: int
    size: int
    host: str
    port: int
    agent_hosts_store: bool
    """Whether torchrun's agent hosts the store. Otherwise rank 0 does."""

    @classmethod
    def read(cls) -> "LaunchVariables":
        if unset := [name for name in _NAMES if not os.environ.get(name, "").strip()]:
            raise ConfigurationError(
                f"pre_barrier() needs {', '.join(unset)} in the environment. "
                "Start the script with torchrun, or set the variables as for init_method='env://'."
            )
        size = _read_integer("WORLD_SIZE", 1, 2**31 - 1)
        rank, port = _read_integer("RANK", 0, size - 1), _read_integer("MASTER_PORT", 1, 65535)
        return cls.of(rank, size, os.environ["MASTER_ADDR"].strip(), port)

    @classmethod
    def of(cls, rank: int, size: int, host: str, port: int) -> "LaunchVariables":
        """For launchers that do not set the variables, such as Lightning's own and SLURM."""
        return cls(
            rank=rank,
            size=size,
            host="127.0.0.1" if host.lower() == "localhost" else host,
            port=port,
            agent_hosts_store=os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
        )

    @property
    def is_loopback(self) -> bool:
        """A name never counts: many machines resolve their own to loopback, while other machines can reach it."""
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return False


def _read_integer(name: str, lowest: int, highest: int) -> int:
    value = os.environ[name].strip()
    if not value.isdecimal() or not lowest <= int(value) <= highest:
        raise ConfigurationError(f"{name}={value!r}: expected a whole number from {lowest} to {highest}.")
    return int(value)
