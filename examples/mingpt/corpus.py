"""Turns a text file into one string, however it was saved, or says why it cannot."""

import codecs
import re
import stat
import unicodedata
from pathlib import Path
from pydoc_data.topics import topics

from examples.mingpt.errors import BadInput

MAX_MIB = 128
"""The largest file that we read: the text is held in memory."""

# UTF-32 comes first, because its little-endian mark starts with UTF-16's.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]")  # all but white space and escape
_SNIFFED_BYTES = 8192
_MAX_CONTROL_SHARE = 0.02  # real text has a stray one at most; random bytes have one in ten


def builtin_text() -> str:
    """Returns Python's language reference, about 450 kB of English that needs no download."""
    return "\n".join(topics[name] for name in sorted(topics))


def read_text(path: str | Path, encoding: str = "utf-8") -> str:
    """Returns the file's text, with LF line ends and composed accents. A byte order mark overrules `encoding`."""
    name = repr(str(path))
    text = _decode(_read_bytes(Path(path), name), encoding, name)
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
    marked = next((codec for mark, codec in _BYTE_ORDER_MARKS.items() if raw.startswith(mark)), None)
    encoding = marked or encoding
    try:
        # Before the strict pass, which would blame the encoding for an archive or an image.
        head = raw[:_SNIFFED_BYTES].decode(encoding, errors="replace")
        if len(_CONTROL_CHARACTERS.findall(head)) > max(1, _MAX_CONTROL_SHARE * len(head)):
            raise BadInput(
                f"{name} is binary, not text. Unpack it or export it as plain text; "
                "if it is UTF-16 with no byte order mark, add data.encoding=utf-16-le (or utf-16-be)."
            )
        text = raw.decode(encoding)
    except (LookupError, TypeError):
        raise BadInput(f"data.encoding={encoding!r} is not a text encoding. Try utf-8, cp1252 or utf-16-le.") from None
    except UnicodeDecodeError as error:
        line = raw[: error.start].decode(encoding, errors="replace").count("\n") + 1
        fix = "" if marked else ", or name its encoding, as in data.encoding=cp1252"
        raise BadInput(
            f"{name} is not valid {encoding}: byte 0x{raw[error.start]:02x} in line {line}. Save it as UTF-8{fix}."
        ) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise BadInput(f"{name} is binary or damaged: line {line} has a NUL byte. Remove it, or use another file.")
    return text
