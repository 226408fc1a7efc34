"""Work shared among threads."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIPS = Path("/proc/self/cgroup")


def cpu_count() -> int:
    """The CPUs that this process may keep busy: those it may run on, or fewer under a container's quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min([allowed, *_quotas()]))


def _quotas() -> Iterator[float]:
    """In CPUs, for this process's control group and each one above it.

    A container often sees its own group at the root under the host's name for it, so some folders are missing.
    """
    for line in _read(_MEMBERSHIPS).splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):  # version 2 names no controllers
            continue
        group = Path(name.lstrip("/"))
        for level in (group, *group.parents):
            if controllers:
                folder = _CGROUPS / "cpu" / level
                limit = _read(folder / "cpu.cfs_quota_us").split() + _read(folder / "cpu.cfs_period_us").split()
            else:
                limit = _read(_CGROUPS / level / "cpu.max").split()
            if len(limit) == 2 and limit[0] not in ("max", "-1"):
                yield int(limit[0]) / int(limit[1])


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def prefetched[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], workers: int
) -> Iterator[Result]:
    """`map`, a few items ahead. Threads do: decoding releases the interpreter lock, and they die with the process."""
    if not workers:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(workers) as pool:
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
