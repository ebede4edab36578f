from collections.abc import Callable, Iterator

import pytest

from lightning_ft.transport import gloo_flags
from tests.transport.processes import Child, StoreServer


@pytest.fixture(autouse=True)
def _no_gloo_settings(monkeypatch: pytest.MonkeyPatch) -> None:
    for name in (
        gloo_flags.RANK_AS_SEQUENCE_NUMBER,
        gloo_flags.LAZY_INIT,
        "GLOO_SOCKET_IFNAME",
        "TORCHELASTIC_USE_AGENT_STORE",
    ):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def fork() -> Iterator[Callable[..., Child]]:
    children: list[Child] = []

    def start(function: Callable[..., object], *arguments: object) -> Child:
        children.append(Child(function, *arguments))
        return children[-1]

    yield start
    for child in children:
        child.end()


@pytest.fixture
def server() -> Iterator[StoreServer]:
    server = StoreServer()
    yield server
    server.end()
