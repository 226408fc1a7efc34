"""Writing files so that nothing is lost: not to a crash, not to a second writer, and nothing of the user's.

Each folder that fas writes into has a ledger, with a line for every file written: its name, its kind and its digest.
A file is replaced only if the ledger has it as it now is. The ledger travels with a moved or copied folder.
"""

import contextlib
import fcntl
import hashlib
import itertools
import json
import logging
import os
import re
import secrets
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fas.errors import FasError

LEDGER = ".fas-written"
PART = "part of a folder that fas keeps"  # the kind of a file whose name the user did not choose
_ADOPTED = "adopted"

_log = logging.getLogger("fas")

# The system's locks belong to a process, so its threads need their own. A forked child holds neither.
_thread_locks: dict[Path, threading.Lock] = {}
os.register_at_fork(after_in_child=_thread_locks.clear)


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


def file_digest(path: Path | str) -> str:
    with open(path, "rb") as file:  # noqa: PTH123
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


@contextmanager
def replacing(path: Path, kind: str = PART, *, force: bool = False) -> Iterator[Path]:
    """Yields a temporary name. The file takes `path`'s place whole, or not at all.

    Args:
        kind: what the file is, such as "score file". It replaces only an unedited file that fas wrote, of that kind.
        force: skip the ledger, since the caller has read what is there and knows it for its own.
    """
    target = path.resolve()  # a link stays, and leads to the new file
    partial = target.with_name(f".partial-{os.getpid()}-{secrets.token_hex(4)}-{target.name[-50:]}")
    with _reporting(path):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            with partial.open("rb") as written:
                os.fsync(written.fileno())
            if force:
                partial.replace(target)
            else:
                _commit(partial, target, kind)
        finally:
            partial.unlink(missing_ok=True)


def write_file(path: Path, content: bytes | str, kind: str = PART, *, force: bool = False) -> None:
    with replacing(path, kind, force=force) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


def remove_file(path: Path, kind: str = PART) -> None:
    """Deletes a file of fas's own that is out of date, under the same rules as replacing it."""
    require_replaceable(path, kind)
    if path.exists():
        with _reporting(path), _ledger(path.resolve()) as ledger:
            ledger.make_way(kind)
            path.unlink(missing_ok=True)


def require_replaceable(path: Path, kind: str = PART) -> None:
    """Refuses, before the work is done, what `replacing` would refuse after it."""
    target = path.resolve()
    if not target.exists():
        return
    if not target.with_name(LEDGER).exists():
        raise _not_ours(path)
    with _reporting(path), _ledger(target) as ledger:
        ledger.require_ours(kind)


def require_distinct(output: Path, *inputs: Path) -> None:
    for path in inputs:
        if output.exists() and path.exists() and output.samefile(path):
            raise FasError(f"{output} is an input of this command, so it cannot be the output too")


def adopt(path: Path) -> None:
    """Lets a file be replaced that the caller knows for fas's own, but no ledger has: format 1 kept none.

    Nothing tells whether it was edited, so when other content replaces it, it is kept beside that as NAME.old.
    """
    if path.is_file():
        with _reporting(path), _ledger(path.resolve()) as ledger:
            if not ledger.entries():
                ledger.add(_ADOPTED, file_digest(path))


def keep_copy(path: Path) -> None:
    """Of a file that is about to be replaced, and may hold something of the user's."""
    names = (path.with_name(f"{path.name}.old{number or ''}") for number in itertools.count())
    copy = next(name for name in names if not name.exists())
    with _reporting(copy):
        shutil.copyfile(path, copy)
    _log.info(f"The earlier {path.name} is kept as {copy}")


@contextmanager
def locked(folder: Path, wait: bool = False) -> Iterator[None]:
    """Keeps other processes and threads out of a folder. The lock ends with this process, however that ends."""
    with contextlib.ExitStack() as stack:
        with _reporting(folder):
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(_holding(folder.resolve() / ".lock", wait))
            _remove_abandoned(folder)
        yield


class _Ledger:
    """What the ledger of its folder says about one file."""

    def __init__(self, path: Path, descriptor: int) -> None:
        self.path = path
        self.descriptor = descriptor

    def entries(self) -> list[tuple[str, str]]:
        """The kind and the digest of each version that was written, the latest last."""
        content = os.pread(self.descriptor, os.fstat(self.descriptor).st_size, 0)
        name = re.escape(json.dumps(self.path.name))
        return re.findall(rf"\n{name}\t(.*)\t([0-9a-f]{{32}})", content.decode("latin-1"))

    def add(self, kind: str, digest: str) -> None:
        """The newline comes first, so that a line that a crash cut short spoils no other."""
        os.write(self.descriptor, f"\n{json.dumps(self.path.name)}\t{kind}\t{digest}".encode())
        os.fsync(self.descriptor)

    def require_ours(self, kind: str) -> str:
        """Returns the kind under which the file, as it now is, was entered."""
        entries = self.entries()
        if not entries or not self.path.is_file():
            raise _not_ours(self.path)
        present = file_digest(self.path)
        kinds = [entered for entered, digest in entries if digest == present]
        if not kinds:
            raise FasError(
                f"{self.path} was changed after fas wrote it, so it is not replaced. Move it away or delete it"
            )
        if kinds[-1] not in (kind, _ADOPTED):
            raise FasError(f"{self.path} is another output of fas (a {kinds[-1]}). Choose another name")
        return kinds[-1]

    def make_way(self, kind: str) -> None:
        if self.require_ours(kind) == _ADOPTED:
            keep_copy(self.path)


@contextmanager
def _ledger(path: Path) -> Iterator[_Ledger]:
    with _holding(path.with_name(LEDGER), wait=True) as descriptor:
        yield _Ledger(path, descriptor)


def _commit(partial: Path, path: Path, kind: str) -> None:
    """The ledger first: after a crash, it has the old file and the new one."""
    digest = file_digest(partial)
    with _ledger(path) as ledger:
        if path.exists():
            if path.is_file() and file_digest(path) == digest:
                return
            entries = ledger.entries()
            is_edited = path.is_file() and file_digest(path) not in {entered for _, entered in entries}
            if is_edited and kind == PART and entries[-1:] == [(PART, digest)]:
                _log.info(f"{path} keeps its edits, since there is nothing new to write to it")
                return
            ledger.make_way(kind)
        ledger.add(kind, digest)
        partial.replace(path)


def _not_ours(path: Path) -> FasError:
    return FasError(f"{path} exists, and fas has no record of writing it. Choose another name, or move it away")


@contextmanager
def _reporting(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FasError(f"could not write {path}: {error.strerror or error}. What was there is unchanged") from error


@contextmanager
def _holding(path: Path, wait: bool) -> Iterator[int]:
    """Yields the descriptor of a file that nobody else holds meanwhile."""
    busy = FasError(f"another process is working in {path.parent}")
    thread_lock = _thread_locks.setdefault(path, threading.Lock())
    if not thread_lock.acquire(blocking=wait):
        raise busy
    try:
        with path.open("a+b") as file:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                raise busy from None
            yield file.fileno()
    finally:
        thread_lock.release()


def _remove_abandoned(folder: Path) -> None:
    """The temporary files of writers that were killed."""
    for path in folder.glob(".partial-*"):
        match = re.match(r"\.partial-(\d{1,7})-[0-9a-f]{8}-", path.name)
        if match and not Path("/proc", match[1]).exists():
            path.unlink(missing_ok=True)
