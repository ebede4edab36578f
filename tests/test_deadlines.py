import signal
import time

import pytest

from lightning_ft.deadlines import BackgroundCall
from tests.transport.processes import FOREVER_S, Child, signal_past_the_main_thread


def test_a_ctrl_c_that_wakes_nobody_ends_the_wait_for_a_call():
    def wait(pipe):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            call = BackgroundCall(lambda: (signal_past_the_main_thread(signal.SIGINT), pipe.recv()))
            call.wait(time.monotonic() + FOREVER_S)
        return "interrupted"

    child = Child(wait)
    try:
        assert child.receive() == "interrupted"
    finally:
        child.end()
