"""Lets tests run under `LIGHTNING_FT_START_METHOD=script`: the script is this module, and makes the test's one call."""

import functools
import os
import pickle
import sys
import tempfile
from unittest import mock

import cloudpickle

from lightning_ft.supervisor.starting.program import Program
from lightning_ft.supervisor.starting.script import Rerun


def may_run_as_a_script(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        if os.environ.get("LIGHTNING_FT_START_METHOD") != "script" or Rerun.current:
            return function(*args, **kwargs)
        with tempfile.NamedTemporaryFile() as file:
            cloudpickle.dump(functools.partial(wrapper, *args, **kwargs), file)
            file.flush()
            with mock.patch.object(
                Program, "of_this_process", lambda: Program(__name__, True, (file.name,), os.getcwd())
            ):
                return function(*args, **kwargs)

    return wrapper


if __name__ == "__main__":
    with open(sys.argv[1], "rb") as call:
        make_call = pickle.load(call)
    make_call()
