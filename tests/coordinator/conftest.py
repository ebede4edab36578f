import pytest

from lightning_ft.coordinator.connect import connect
from lightning_ft.coordinator.url import CoordinatorUrl


@pytest.fixture
def client():
    """Makes coordinators from URLs, and closes them."""
    made = []

    def make(url, timeout=30):
        made.append(connect(CoordinatorUrl.parse(url), timeout=timeout))
        return made[-1]

    yield make
    for coordinator in made:
        coordinator.close()
