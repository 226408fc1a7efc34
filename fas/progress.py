"""Notes and progress bars. Both go to standard error, which leaves standard output to results."""

import functools
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console

log = logging.getLogger("fas")


@functools.cache
def console() -> "Console":
    """Made on first use, since importing rich is a twentieth of a short command."""
    from rich.console import Console

    return Console(stderr=True, markup=False, highlight=False, emoji=False)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        console().print(record.getMessage(), soft_wrap=True)  # above any progress bar


def show_notes(level: int = logging.INFO) -> None:
    """Prints what fas understood and did, and its progress, as the commands do. Otherwise only warnings show."""
    log.handlers = [_Notes()]
    log.propagate = False
    log.setLevel(level)


@contextmanager
def progress_bar(title: str, total: int, unit: str, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yields advance(count, remark). The bar shows on a terminal or in a notebook, where notes are switched on."""
    watched = sys.stderr.isatty() or "ipykernel" in sys.modules
    if not (watched and log.isEnabledFor(logging.INFO)):
        yield lambda *_: None
        return
    from rich import progress

    with progress.Progress(
        progress.TextColumn(title, markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.fields[remark]}", markup=False),
        progress.TimeRemainingColumn(),
        console=console(),
        transient=True,
        refresh_per_second=2,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(title, total=total, completed=done, remark="")

        def advance(count: int = 1, remark: str = "") -> None:
            bar.update(task, advance=count, remark=f"{remark} {bar.tasks[0].speed or 0:.1f} {unit}/s".strip())

        yield advance
