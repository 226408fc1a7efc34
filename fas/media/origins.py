"""Where a picture's bytes lie: in a file, or in memory.

Paths stay strings here. pathlib interns each name, and over a data set Python keeps rebuilding its table of those.
"""

import io
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from fas.errors import FasError

MAX_BYTES = 2**30  # of a file object or a pipe, which are read into memory
UPLOAD = "the upload"

_LONGEST_NAME = 300


def unreadable(name: str, reason: object) -> FasError:
    """A library's own message may quote the file's bytes, so it is cut before any such quotation."""
    text = str(getattr(reason, "strerror", None) or reason)
    text = re.split(r"""\bb['"]""", text)[0].strip(" :(\n")
    return FasError(f"cannot read {name}: {text[:160] or 'it is damaged'}")


@dataclass(frozen=True)
class Origin:
    name: str  # the path, unless there is content
    content: bytes | None = field(default=None, repr=False)

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        try:
            with open(self.name, "rb") if self.content is None else io.BytesIO(self.content) as file:  # noqa: PTH123
                yield file
        except OSError as error:
            raise unreadable(self.name, error) from None

    def read(self, count: int = -1) -> bytes:
        with self.open() as file:
            return file.read(count)


def origin_of(source: object) -> Origin:
    if isinstance(source, str | os.PathLike):
        return _of_path(os.fsdecode(source))
    if isinstance(source, bytes | bytearray | memoryview):
        return Origin(UPLOAD, bytes(source))
    if hasattr(source, "read"):
        return Origin(UPLOAD, _content(source, UPLOAD))  # type: ignore[arg-type]
    raise FasError(
        f"an input must be a path, bytes, a binary file, a PIL image or an RGB array, not {type(source).__name__}"
    )


def _of_path(path: str) -> Origin:
    try:
        mode = os.stat(path).st_mode  # noqa: PTH116
    except (OSError, ValueError) as error:
        raise _no_file(path, error) from None
    if stat.S_ISREG(mode):
        return Origin(path)
    if stat.S_ISDIR(mode):
        raise FasError(f"{Path(path)} is a folder. Pass its files to predict_many")
    with Origin(path).open() as file:  # a pipe, which can be read only once
        return Origin(path, _content(file, path))


def _no_file(text: str, error: Exception) -> FasError:
    """The text may be the picture itself, or hold a password, and must then stay out of logs."""
    if text.startswith("data:") or len(text) > _LONGEST_NAME or "\0" in text:
        return FasError(f"a text of {len(text):,} characters names no file. Decode base64 or a data URL to bytes")
    if re.match(r"(https?|rtsps?|rtmp|ftp):/", text):
        return FasError("an address is not fetched. Download the file and pass its bytes, or watch it as a stream")
    return unreadable(text, error)


def _content(file: BinaryIO, name: str) -> bytes:
    """From the start, where a file can go back there: a web framework may have read or written it already."""
    content = io.BytesIO()
    try:
        if hasattr(file, "seekable") and file.seekable():
            file.seek(0)
        while content.tell() <= MAX_BYTES and (chunk := file.read(2**20)):
            content.write(chunk)
    except (TypeError, UnicodeError):
        raise unreadable(name, "its read() gives no bytes. Open it in binary mode, or pass its bytes") from None
    except (OSError, ValueError) as error:
        raise unreadable(name, error) from None
    if content.tell() > MAX_BYTES:
        raise unreadable(name, f"it is past the limit of {MAX_BYTES:,} bytes in memory. Save it, and pass the path")
    return content.getvalue()
