"""Messages as plain data: opening one imports nothing and calls nothing that the sender chose.

    mark | the tokens' size | tokens | bulk

The tokens are one flat MessagePack list, which spells the value depth first. A token is None, a bool, a number, a
string, `[kind, n]` before the n parts of a value of that kind, or `["", n]` for the next n bytes of the bulk.
Nothing refers back, so a message cannot describe much more than it holds, and an object sent twice arrives as two.
"""

import struct
from collections.abc import Sequence
from typing import Any

import msgspec
from torch import Tensor

from lightning_ft.codec import kinds
from lightning_ft.codec.classes import UnknownClass
from lightning_ft.codec.raw import SetAside
from lightning_ft.errors import ConfigurationError, FaultToleranceError

MARK = b"FTP1"
MOST_LEVELS = 100
_HEADER = struct.Struct("<4sQ")
_BULK, _ASIDE = "", "aside"
_ARRAY_32 = b"\xdd"

_Token = bool | int | float | str | tuple[str, int] | None
_DECODER = msgspec.msgpack.Decoder(list[_Token])


def dumps(value: object, set_aside: SetAside | None, name: str) -> bytes:
    writer = _written(value, set_aside, name)
    tokens = msgspec.msgpack.encode(writer.tokens)
    return b"".join((_HEADER.pack(MARK, len(tokens)), tokens, *writer.bulk))


def check(value: object, name: str) -> None:
    _written(value, lambda tensor: 0, name)


def loads(message: bytes, tensors: Sequence[Tensor]) -> Any:
    try:
        return _Reader(memoryview(message), tensors).read_all()
    except UnknownClass as error:
        raise FaultToleranceError(
            f"A message from another replica was not opened: {error}. Run the same program on every machine, and "
            "import that class at its top."
        ) from None
    except Exception as error:  # The parts are a stranger's, and each library rejects wrong ones in its own way.
        raise FaultToleranceError(
            f"A message from another replica is malformed ({type(error).__name__}: {str(error)[:200]}). Something "
            "else is writing to the run's ports, or the transport corrupts data."
        ) from error


def _written(value: object, set_aside: SetAside | None, name: str) -> "_Writer":
    writer = _Writer(set_aside)
    try:
        writer.write((value,), 0)
    except kinds.Unsendable as error:
        steps = error.steps[::-1]
        place = name + "".join(steps if len(steps) <= 16 else [*steps[:16], "..."])
        raise ConfigurationError(
            f"{place} cannot be sent to the other replicas: it is {error}. Machines that share no secret exchange "
            "only plain data. Set LIGHTNING_FT_TOKEN to the same secret on every machine, and they exchange "
            "whatever can be pickled."
        ) from None
    return writer


class _Writer:
    def __init__(self, set_aside: SetAside | None) -> None:
        self.tokens: list[_Token] = []
        self.bulk: list[memoryview] = []
        self._set_aside = set_aside

    def write(self, parts: Sequence[Any], level: int, whole: kinds.Kind | None = None) -> None:
        add = self.tokens.append
        for index, part in enumerate(parts):
            cls = type(part)
            if (
                (cls is str and (part.isascii() or _is_unicode(part)))
                or (cls is int and -(2**63) <= part < 2**63)
                or cls is float
                or cls is bool
                or part is None
            ):
                add(part)
            elif cls is kinds.Bulk:
                add((_BULK, len(part.data)))
                self.bulk.append(part.data)
            else:
                try:
                    self._write_composite(part, level)
                except kinds.Unsendable as error:
                    if whole is not None and (step := whole.step_to(parts, index)):
                        error.steps.append(step)
                    raise

    def _write_composite(self, value: Any, level: int) -> None:
        if level >= MOST_LEVELS:
            raise kinds.Unsendable(value, f"is nested more than {MOST_LEVELS} levels deep, or contains itself")
        kind = kinds.kind_of(value)
        if kind is kinds.TENSOR and self._set_aside is not None:
            self.tokens.append((_ASIDE, self._set_aside(value)))
            return
        parts = kind.take_apart(value)
        self.tokens.append((kind.name, len(parts)))
        self.write(parts, level + 1, kind)


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


class _Reader:
    def __init__(self, message: memoryview, tensors: Sequence[Tensor]) -> None:
        mark, size = _HEADER.unpack_from(message)
        tokens = message[_HEADER.size : _HEADER.size + size]
        if mark != MARK or len(tokens) != size:
            raise ValueError("its header is wrong")
        # The decoder may reserve room for the whole list before it reads any of it.
        if tokens[:1] == _ARRAY_32 and int.from_bytes(tokens[1:5], "big") > size:
            raise ValueError("it claims more tokens than it has bytes")
        self._tokens = _DECODER.decode(tokens)[::-1]
        self._bulk = message[_HEADER.size + size :]
        self._tensors = tensors

    def read_all(self) -> Any:
        (value,) = self._read(1, 0)
        if self._tokens or self._bulk:
            raise ValueError("it goes on after its end")
        return value

    def _read(self, count: int, level: int, whole: kinds.Kind | None = None) -> list[Any]:
        if not 0 <= count <= len(self._tokens):
            raise ValueError("it ends early")
        parts: list[Any] = []
        for _ in range(count):
            token = self._tokens.pop()
            if not isinstance(token, tuple):
                parts.append(token)
                continue
            name, number = token
            if name == _BULK and whole is not None and whole.has_bulk and 0 <= number <= len(self._bulk):
                parts.append(self._bulk[:number])
                self._bulk = self._bulk[number:]
            elif name == _ASIDE and number >= 0:
                parts.append(self._tensors[number])
            elif level >= MOST_LEVELS:
                raise ValueError(f"it is nested more than {MOST_LEVELS} levels deep")
            else:
                kind = kinds.BY_NAME[name]
                parts.append(kind.rebuild(self._read(number, level + 1, kind)))
        return parts
