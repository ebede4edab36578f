"""On the `PYTHONPATH` of the interpreters that tests start, to spare them a third of their imports' time.

That third goes to the collector, which walks all of torch several times as it loads and again at exit. Here it is
told to leave what torch and Lightning have made as they load. All that a program makes afterwards is collected as ever.
"""

import gc
import os
import sys


def _is_loading(name):
    return getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False)


def _freeze_imports(phase, info):
    if phase == "stop" and (_is_loading("torch") or _is_loading("lightning")):
        gc.freeze()


gc.callbacks.append(_freeze_imports)

if "SIMULATED_GPUS" in os.environ:
    from tests.gpu import simulated

    simulated.install()
