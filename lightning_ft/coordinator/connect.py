"""From a URL to a coordinator."""

from lightning_ft.coordinator.interface import Coordinator
from lightning_ft.coordinator.tcp import TcpCoordinator
from lightning_ft.coordinator.url import CoordinatorUrl
from lightning_ft.errors import ConfigurationError


def connect(url: CoordinatorUrl, *, timeout: float) -> Coordinator:
    """Touches no network: the first call connects, as does the next after a failure. Each takes at most `timeout`.

    Besides `CoordinatorUnavailable`, a call raises `ConfigurationError` if etcd refuses our credentials, or we its
    certificate.
    """
    if url.scheme == "tcp":
        return TcpCoordinator(url.endpoints[0], url.run, timeout)
    try:
        from lightning_ft.coordinator.etcd import EtcdCoordinator
    except ModuleNotFoundError as error:
        raise ConfigurationError(
            f"The coordinator {url} needs the package {error.name}: pip install 'lightning-ft[etcd]'."
        ) from None
    return EtcdCoordinator(url, timeout)
