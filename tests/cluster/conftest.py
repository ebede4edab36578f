import pytest

from tests.cluster.hosts import PROGRAM
from tests.harness import fit


@pytest.fixture(scope="session")
def six(tmp_path_factory):
    """The oracle for 6 replicas: one machine, no fault."""
    return fit(tmp_path_factory.mktemp("six"), devices=6, **PROGRAM)


@pytest.fixture(scope="session")
def two(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("two"), devices=2, **PROGRAM)
