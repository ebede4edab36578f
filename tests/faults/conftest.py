import pytest

from tests.harness import fit


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    """The oracle: the harness's default run with no fault."""
    return fit(tmp_path_factory.mktemp("reference"))
