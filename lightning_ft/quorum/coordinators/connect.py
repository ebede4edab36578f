"""From a URL to a coordinator."""

from lightning_ft.errors import ConfigurationError
from lightning_ft.quorum.coordinators.interface import Coordinator
from lightning_ft.quorum.coordinators.tcp import TcpCoordinator
from lightning_ft.quorum.coordinators.url import CoordinatorUrl


def connect(url: CoordinatorUrl, *, timeout: float) -> Coordinator:
    """Touches no network: the first call connects, as does the next after a failure. Each takes at most `timeout`.

    Besides `CoordinatorUnavailable`, a call raises `ConfigurationError` if etcd refuses our credentials, or we its
    certificate.
    """
    if url.scheme == "tcp":
        return TcpCoordinator(url.endpoints[0], url.run, timeout)
    try:
        from lightning_ft.quorum.coordinators.etcd import EtcdCoordinator
    except ModuleNotFoundError as error:
        raise ConfigurationError(
            f"The coordinator {url} needs the package {error.name}: pip install 'lightning-ft[etcd]'."
        ) from None
    return EtcdCoordinator(url, timeout)
