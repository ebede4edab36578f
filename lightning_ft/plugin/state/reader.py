"""Loads what `ckpt_path` names, running no code that the file chooses, and foretells whether a snapshot will load."""

import copy
import errno
import functools
import hmac
import inspect
import io
import json
import os
import pickle
import re
import types
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_ft.engine.interfaces import SECTION, Checkpoint
from lightning_ft.errors import SnapshotError
from lightning_ft.events import say
from lightning_ft.plugin.sharding import copies
from lightning_ft.plugin.sharding import state as sharded_state
from lightning_ft.plugin.sharding.sizes import sizes_of
from lightning_ft.plugin.state.allowed_classes import AllowedClasses, beyond_torch
from lightning_ft.plugin.state.pickle_needs import Need, needs_of_pickle, needs_of_value
from lightning_ft.plugin.state.snapshot_file import checksum_in_name, mappable, opened
from lightning_ft.snapshots.parts_reader import is_in_parts

_VOUCHER = re.compile(rb"vouched for: ([0-9a-f]{64}) ((?:[0-9a-f]{2})+)")
_ADVICE = "Name a Lightning checkpoint, or pass ckpt_path=latest_snapshot(folder), which finds the newest whole one."
_MOST_NAMED = 5


class CheckpointReader:
    """`key` is one that only this run's processes have, with which a snapshot can vouch for its classes to them."""

    def __init__(
        self,
        trainer: Trainer,
        key: bytes | None = None,
        alone: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        """`alone`: for the program's code, which only some processes may be asked to run."""
        self.weights_only: bool | None = None
        """As the program has passed it."""
        self._trainer = trainer
        self._key = key
        self._alone = alone
        # Before 2.6 Lightning opens every checkpoint without restriction, and a program cannot ask for that.
        self._has_choice = "weights_only" in inspect.signature(trainer.fit).parameters
        self._allowed: AllowedClasses | None = None
        self._said: set[str] = set()

    def note_classes(self) -> AllowedClasses:
        """The first call belongs where Lightning loads a checkpoint."""
        if self._allowed is None:
            with self._alone():
                self._allowed = AllowedClasses(self._trainer)
        return self._allowed

    def load(self, path: Any, checkpoint_io: Any, stock: Callable[[], Any], weights_only: bool | None) -> Checkpoint:
        """`stock` loads the file through `checkpoint_io`, as Lightning would."""
        self.weights_only, path = weights_only, str(path)
        try:
            checkpoint = self._load(path, checkpoint_io, stock)
        except Exception as error:
            if not _blames_the_file(error):
                raise
            raise SnapshotError(
                f"{path} cannot be loaded, and may be truncated or no checkpoint at all ({type(error).__name__}: "
                f"{str(error).partition(chr(10))[0][:200]}). {_ADVICE}"
            ) from error
        if not (isinstance(checkpoint, dict) and "pytorch-lightning_version" in checkpoint):
            raise SnapshotError(
                f"{path} is not a Lightning checkpoint. If it is a bare state_dict, give it to the model's "
                f"load_state_dict, and pass no ckpt_path. {_ADVICE}"
            )
        if not is_in_parts(path):
            copies.settle_one_file(self._trainer, checkpoint)
        return checkpoint

    def review(self, checkpoint: Checkpoint) -> None:
        """Of one that is about to be a snapshot. It says once what would keep the same command from loading it."""
        if self._is_unrestricted:
            return
        try:
            refused = self._refuse(needs_of_value(checkpoint))
        except Exception as error:  # The writer reports its own failure.
            self._say_once(f"THE STATE CANNOT BE SAVED in a snapshot ({type(error).__name__}: {error})")
            return
        if not refused:
            return
        if self._key is not None and SECTION in checkpoint:
            listed = json.dumps(sorted(refused)).encode().hex()
            checkpoint[SECTION]["voucher"] = f"vouched for: {self._sign(listed.encode()).decode()} {listed}"
        if self._has_choice:
            self._say_once(
                f"THE SAME COMMAND WILL NOT RESUME from this run's snapshots: they hold {_names(refused)}, which a "
                "new start cannot tell to be safe. Keep plain data in the state, or pass weights_only=False to fit"
            )

    @property
    def _is_unrestricted(self) -> bool:
        if self.weights_only is None:
            return _is_set("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD")
        return not self.weights_only

    def _load(self, path: str, checkpoint_io: Any, stock: Callable[[], Any]) -> Any:
        if is_in_parts(path):
            return sharded_state.read(self._trainer, path, lambda file: self._unpickle(file, path))
        if checksum_in_name(path):
            with opened(path) as file:
                if _reads_plain_files(checkpoint_io):
                    return self._unpickle(file, path)
        if self._maps and _reads_plain_files(checkpoint_io) and os.path.isfile(path):
            stock = functools.partial(self._load_as_stock, path, stock)
        try:
            return stock()
        except pickle.UnpicklingError:
            if self._is_unrestricted:
                raise
        with opened(path) as file:  # It holds classes that torch does not know.
            return self._unpickle(file, path)

    @property
    def _maps(self) -> bool:
        """A worker then has in memory only the pages of a single file that its part is on."""
        return sizes_of(self._trainer).workers > 1

    def _load_as_stock(self, path: str, stock: Callable[[], Any]) -> Any:
        with opened(path) as file:
            name = mappable(file)
            return _load_mapped(name, weights_only=self.weights_only) if name else stock()

    def _unpickle(self, file: Any, path: str) -> Any:
        load: Callable[..., Any] = functools.partial(torch.load, file, map_location="cpu")
        if self._maps and (name := mappable(file)):
            load = functools.partial(_load_mapped, name)
        if self._is_unrestricted:
            return load(weights_only=self.weights_only)
        archive = torch._C.PyTorchFileReader(file)
        if archive.has_record("constants.pkl"):  # type: ignore[attr-defined]
            raise ValueError("it is a TorchScript program")
        data = archive.get_record("data.pkl")
        file.seek(0)
        needs = needs_of_pickle(data)
        if not beyond_torch(needs):
            return load(weights_only=True)
        refused = self._refuse(needs)
        if not refused <= self._vouched_for_in(data):
            if self._has_choice or _is_set("TORCH_FORCE_WEIGHTS_ONLY_LOAD"):
                raise SnapshotError(
                    f"{path} was not loaded: it holds {_names(refused)}, which this program's own state does not, and "
                    "opening it could run code. If you trust the file, pass weights_only=False with ckpt_path."
                )
            self._say_once(
                f"{path} holds {_names(refused)}, and is UNPICKLED WITHOUT RESTRICTION, as Lightning before 2.6 does "
                "with any checkpoint. TORCH_FORCE_WEIGHTS_ONLY_LOAD=1 forbids that"
            )
        elif refused:
            self._say_once(f"{path} holds {_names(refused)}, which is allowed because this run has signed for it")
        return load(weights_only=False, pickle_module=_pickle_for(data))

    def _refuse(self, needs: set[Need]) -> set[Need]:
        needs = beyond_torch(needs)
        return self.note_classes().refuse(needs) if needs and not _is_set("TORCH_FORCE_WEIGHTS_ONLY_LOAD") else needs

    def _vouched_for_in(self, data: bytes) -> set[Need]:
        """Whoever copies a voucher into another file gets no more than the classes of the run's own state."""
        found = _VOUCHER.search(data)
        if self._key is None or found is None or not hmac.compare_digest(found[1], self._sign(found[2])):
            return set()
        return {Need(*need) for need in json.loads(bytes.fromhex(found[2].decode()))}

    def _sign(self, listed: bytes) -> bytes:
        return hmac.digest(self._key or b"", b"classes of a snapshot " + listed, "sha256").hex().encode()

    def _say_once(self, line: str) -> None:
        if line not in self._said and self._trainer.is_global_zero:
            say(f"step {self._trainer.global_step}: {line}")
        self._said.add(line)


def _load_mapped(name: str, **options: Any) -> Any:
    """Only weights and optimizers' states stay in the file, since loading copies them. Hooks may keep the rest."""
    checkpoint = torch.load(name, map_location="cpu", mmap=True, **options)
    if isinstance(checkpoint, dict) and isinstance(weights := checkpoint.get("state_dict"), dict):
        rest = {key: value for key, value in checkpoint.items() if key not in ("state_dict", "optimizer_states")}
        extra = {key: value for key, value in weights.items() if str(key).endswith("_extra_state")}
        rest, extra = copy.deepcopy((rest, extra))
        checkpoint.update(rest)
        weights.update(extra)
    return checkpoint


def _pickle_for(checked: bytes) -> types.ModuleType:
    """Torch reads the pickle from the file again, where it may have been swapped since it was checked."""

    class Unpickler(pickle._Unpickler):
        def __init__(self, file: io.BytesIO, **options: Any) -> None:
            super().__init__(io.BytesIO(checked), **options)

    module = types.ModuleType("checked_pickle")
    vars(module).update(Unpickler=Unpickler)
    return module


def _reads_plain_files(checkpoint_io: Any) -> bool:
    """By name, which is the same in both of Lightning's packages. An asynchronous one wraps another."""
    inner = getattr(checkpoint_io, "checkpoint_io", None) or checkpoint_io
    return getattr(inner.load_checkpoint, "__qualname__", "") == "TorchCheckpointIO.load_checkpoint"


def _blames_the_file(error: Exception) -> bool:
    """An outage or a lack of memory may pass, so those end one replica and not the run."""
    if isinstance(error, OSError):
        return error.errno in (errno.EINVAL, errno.EISDIR)  # The first is a seek to before a short file's start.
    lacks_memory = isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error)
    return not lacks_memory and type(error).__module__.lstrip("_") in ("builtins", "pickle", "struct", "zipfile")


def _names(needs: Iterable[Need]) -> str:
    names = sorted({need.name.replace(":", ".")[:100] for need in needs})
    return ", ".join(names[:_MOST_NAMED]) + (", ..." if names[_MOST_NAMED:] else "")


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "y", "yes", "true")
