"""Writing files so that a crash or a second process loses nothing."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fas.errors import FasError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary name. The file takes `path`'s place whole, or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{path.name}")
    try:
        yield partial
        with partial.open("rb") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    except OSError as error:
        raise FasError(f"could not write {path}: {error.strerror or error}. What was there is unchanged") from error
    finally:
        partial.unlink(missing_ok=True)


def write_file(path: Path, content: bytes | str) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise FasError(
            f"{path}, line {line}, is not UTF-8 text. Save the file as UTF-8 ('CSV UTF-8' in a spreadsheet)"
        ) from None
    except OSError as error:
        raise FasError(f"cannot read {path}: {error.strerror}") from error


@contextmanager
def locked(folder: Path, wait: bool = False) -> Iterator[None]:
    """Keeps other processes out of a folder. The lock ends with this process, however that ends."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("a") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise FasError(f"another process is working in {folder}") from None
        yield


def require_distinct(output: Path, *inputs: Path) -> None:
    for path in inputs:
        if output.exists() and path.exists() and output.samefile(path):
            raise FasError(f"{output} is an input of this command, so it cannot be the output too")
