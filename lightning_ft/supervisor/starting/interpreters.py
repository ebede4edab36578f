"""Starts replicas as fresh interpreters, which are sent the job as a pickle."""

import mmap
import pickle
import sys
import tempfile
from typing import Any, NoReturn

import cloudpickle
from typing_extensions import override

from lightning_ft.errors import ConfigurationError
from lightning_ft.events import say
from lightning_ft.ipc.config import ReplicaConfig
from lightning_ft.ipc.parcel import is_the_scripts
from lightning_ft.supervisor.starting.entry import Job, serve
from lightning_ft.supervisor.starting.starter import Child, Closers, Starter, start_interpreter


class Interpreters(Starter):
    """For programs that can be neither forked nor run again."""

    def __init__(self, job: Job) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        pickler = _Pickler(self._file)
        try:
            pickler.dump(job)
            pickler.dump(pickler.definitions)
            self._file.flush()
        except Exception as error:
            self.close()
            raise ConfigurationError(
                f"The trainer, model and data cannot be sent to fresh interpreters: {error}. Create that object in a "
                "`setup` hook, or use start_method='fork' or 'script'."
            ) from error
        say(
            "replicas are sent the trainer, model and data as a pickle. They lack the program's patches, signal "
            "handlers and most global settings, and have copies of its memory maps; start_method='script' keeps those"
        )

    @override
    def close(self) -> None:
        self._file.close()

    @override
    def _start(self, config: ReplicaConfig, connection_fd: int, vitals_fd: int, closers: Closers) -> Child:
        descriptors = {"connection_fd": connection_fd, "vitals_fd": vitals_fd, "job_fd": self._file.fileno()}
        arguments = {"argv": sys.argv, "config": pickle.dumps(config), **descriptors}
        return start_interpreter(__name__, arguments, descriptors.values())


class _Pickler(cloudpickle.Pickler):
    """Notes the script's own classes and functions, which it sends by value."""

    def __init__(self, file: Any) -> None:
        super().__init__(file)
        self.definitions: dict[str, object] = {}

    def reducer_override(self, item: Any) -> Any:
        if is_the_scripts(item):
            self.definitions[item.__qualname__] = item
        return super().reducer_override(item)


def main(arguments: dict[str, Any]) -> NoReturn:
    def load() -> Job:
        with mmap.mmap(arguments["job_fd"], 0, access=mmap.ACCESS_READ) as file:  # which has an offset of its own
            unpickler = pickle.Unpickler(file)
            job: Job = unpickler.load()
            # Checkpoints and loaders' workers look them up by name.
            vars(sys.modules["__main__"]).update(unpickler.load())
        return job

    sys.argv[:] = arguments["argv"]
    serve(load, pickle.loads(arguments["config"]), arguments["connection_fd"], arguments["vitals_fd"])
