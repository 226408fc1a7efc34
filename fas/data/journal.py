"""A mapping on disk that only grows, so that long work survives a crash."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from fas.errors import FasError


def read_journal(path: Path) -> Iterator[list[Any]]:
    """Its entries in order. One that a crash cut short is passed over, so that its work is done again."""
    if not path.exists():
        return
    with path.open("rb") as lines:
        for line in lines:
            try:
                yield json.loads(line)
            except ValueError:
                continue


@contextlib.contextmanager
def appending(path: Path) -> Iterator[Callable[..., None]]:
    """Yields add(*values). Each entry is one write, so several processes may add at once."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b", buffering=0) as file:
            if file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n":
                file.write(b"\n")

            def add(*values: Any) -> None:
                file.write(json.dumps(values, separators=(",", ":")).encode() + b"\n")

            yield add
    except OSError as error:
        raise FasError(f"could not write {path}: {error.strerror or error}") from error


def stamp(path: str) -> str:
    """Changes whenever a file's content may have: no program can set the time of its last change of status."""
    status = Path(path).stat()
    return f"{path} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
