import os
from importlib.util import find_spec

import pytest

pytest.register_assert_rewrite("tests.ecosystem.runs")

# `make test-ecosystem` installs the libraries, and puts them on the path.
collect_ignore_glob = [] if find_spec("neuralforecast") else ["test_*.py"]

os.environ.update(RAY_USAGE_STATS_ENABLED="0", DO_NOT_TRACK="1")
