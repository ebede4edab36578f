import os

import pytest


@pytest.fixture(scope="session")
def of_the_session():
    os.environ["LEFT_BY_THE_SESSION"] = "1"


@pytest.fixture(scope="module")
def of_the_module():
    os.environ["LEFT_BY_THE_MODULE"] = "1"


def test_shared_fixtures_leave_no_variables(of_the_session, of_the_module):
    assert not {"LEFT_BY_THE_SESSION", "LEFT_BY_THE_MODULE"} & set(os.environ)
