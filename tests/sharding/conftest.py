import functools

import pytest

from tests.sharding.programs import FSDP, fit


@pytest.fixture(scope="session")
def without_faults(tmp_path_factory):
    @functools.cache
    def run(sizes, replicas=2):
        return fit(tmp_path_factory.mktemp("reference"), sizes, replicas)

    return run


@pytest.fixture
def reference(without_faults):
    return without_faults(FSDP)
