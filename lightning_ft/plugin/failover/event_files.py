"""TensorBoard's event files, which keep their records back while the disk is full.

An error would end the writer's thread. Every later call would then raise or hang, the program's own `add_image` too.
"""

import functools
import os
import struct
import threading
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

from lightning_ft import import_hook
from lightning_ft.plugin.failover.outages import Outages
from lightning_ft.plugin.patches import Patch
from lightning_ft.storage import Spool

LOG_NAME = "TensorBoard"
RECORD_HEADER = struct.Struct("<QI")  # The length of the event, and that length's checksum.
RECORD_FOOTER_SIZE = 4


def guard_event_files(outages: Outages) -> None:
    """Those that this process opens from now on, unless they have a URL."""

    def open_file(stock: Callable[..., Any], path: str, *mode: str) -> Any:
        return stock(path, *mode) if "://" in str(path) else _EventFile(path, outages)

    def make_folder(stock: Callable[[str], None], path: str) -> None:
        if "://" in str(path):
            stock(path)

    def in_tensorboard(module: ModuleType) -> None:
        files = module.tf.io.gfile
        ours = SimpleNamespace(
            GFile=lambda *args: open_file(files.GFile, *args), makedirs=lambda path: make_folder(files.makedirs, path)
        )
        Patch.EVENT_FILE.replace(SimpleNamespace(io=SimpleNamespace(gfile=ours)))

    def in_tensorboard_x(module: ModuleType) -> None:
        Patch.EVENT_FILE_X.replace(functools.partial(open_file, module.open_file))

    import_hook.after(Patch.EVENT_FILE.module_name, in_tensorboard)
    import_hook.after(Patch.EVENT_FILE_X.module_name, in_tensorboard_x)


class _EventFile:
    """Takes records in any pieces, and writes each one whole."""

    def __init__(self, path: str, outages: Outages) -> None:
        self._path = path
        self._outages = outages
        self._lock = threading.Lock()
        self._spool = Spool(path)
        self._record = b""
        self.closed = False
        with outages.surviving(LOG_NAME, path):
            self._make_folder()

    def write(self, piece: bytes) -> None:
        with self._lock:
            self._record = record = self._record + piece
            if len(record) < RECORD_HEADER.size:
                return
            if len(record) < RECORD_HEADER.size + RECORD_HEADER.unpack_from(record)[0] + RECORD_FOOTER_SIZE:
                return
            self._spool.add(record)
            self._record = b""
        self.flush()

    def flush(self) -> None:
        with self._lock:
            if self._spool:
                with self._outages.surviving(LOG_NAME, self._path):
                    if LOG_NAME in self._outages:
                        self._make_folder()
                    self._spool.write()

    def close(self) -> None:
        self.flush()
        self.closed = True

    def _make_folder(self) -> None:
        os.makedirs(os.path.dirname(self._path) or ".", exist_ok=True)
