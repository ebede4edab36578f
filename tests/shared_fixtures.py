"""A pytest plugin that keeps what a module's or session's fixture writes to the environment from later tests.

Such a fixture is set up before a test's own environment is saved, and a fit leaves MASTER_PORT and seeds there.
"""

import inspect
import os
from unittest import mock

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(fixturedef):
    # One that yields may set variables for its tests, and takes them back itself.
    if fixturedef.scope == "function" or inspect.isgeneratorfunction(fixturedef.func):
        return (yield)
    with mock.patch.dict(os.environ):
        return (yield)
