"""Turns a text file into one string, however it was saved, or says why it cannot."""

import json
import re
import stat
import unicodedata
from pathlib import Path
from pydoc_data.topics import topics

from examples.mingpt.errors import BadInput

MAX_MIB = 128
"""The largest file that we read: the text is held in memory."""

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]")  # all but white space and escape
_CHECKED_CHARS = 8192
_MAX_CONTROL_SHARE = 0.02  # real text has a stray one at most; random bytes have one in ten
_FIX = (
    "Unpack it or save it as plain UTF-8 text. If it has no byte order mark, you can name its encoding instead, "
    "as in data.encoding=cp1252 or data.encoding=utf-16-le."
)


def builtin_text() -> str:
    """Returns Python's language reference, about 450 kB of English that needs no download."""
    return "\n".join(topics[name] for name in sorted(topics))


def read_text(path: str | Path, encoding: str = "utf-8") -> str:
    """Returns the file's text, with LF line ends and composed accents. A byte order mark overrules `encoding`."""
    name = repr(str(path))
    text = _decode(_read_bytes(Path(path), name), encoding, name)
    _refuse_binary(text, name)
    text = text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if not text or text.isspace():
        raise BadInput(f"{name} is empty. Point data.path at a file with text in it.")
    return unicodedata.normalize("NFC", text)


def _read_bytes(path: Path, name: str) -> bytes:
    try:
        path = path.expanduser()
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # opening a pipe could wait for ever
            kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a pipe or a device"
            raise BadInput(f"{name} is {kind}. Point data.path at one text file.")
        if status.st_size > MAX_MIB * 2**20:
            raise BadInput(f"{name} is too large: {status.st_size:,} bytes, over {MAX_MIB} MiB. Use a part of it.")
        return path.read_bytes()
    except FileNotFoundError:
        raise BadInput(f"{name} does not exist. Check data.path; it is relative to {Path.cwd()}.") from None
    except (OSError, RuntimeError) as error:  # expanduser raises RuntimeError for an unknown user
        raise BadInput(f"{name} cannot be read ({error}). Check data.path and the file's permissions.") from None


def _decode(raw: bytes, encoding: str, name: str) -> str:
    # These answers come from a byte order mark. The others are guesses that hold only for JSON.
    if (marked := json.detect_encoding(raw)) in ("utf-8-sig", "utf-16", "utf-32"):
        encoding = marked
    try:
        return raw.decode(encoding)
    except (LookupError, TypeError):
        raise BadInput(f"data.encoding={encoding!r} is not a text encoding. Try utf-8, cp1252 or utf-16-le.") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, errors="replace").count("\n") + 1
        raise BadInput(
            f"{name} is binary, or not valid {encoding}: byte 0x{error.object[error.start]:02x} in line {line}. {_FIX}"
        ) from None


def _refuse_binary(text: str, name: str) -> None:
    head = text[:_CHECKED_CHARS]
    if len(_CONTROL_CHARACTERS.findall(head)) > max(1, _MAX_CONTROL_SHARE * len(head)):
        raise BadInput(f"{name} is binary, not text. {_FIX}")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise BadInput(f"{name} is binary or damaged: line {line} has a NUL byte. Remove it, or use another file.")
