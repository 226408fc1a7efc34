"""Notes and progress bars. Both go to standard error, which leaves standard output to results."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console

log = logging.getLogger("fas")
console = Console(stderr=True, markup=False, highlight=False, emoji=False)


@contextmanager
def progress_bar(title: str, total: int, unit: str, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yields advance(count, remark). The bar shows on a terminal, where notes are switched on."""
    columns = progress.TextColumn(title, markup=False), progress.BarColumn(), progress.MofNCompleteColumn()
    text = progress.TextColumn("{task.fields[remark]}", markup=False)
    hidden = not (console.is_terminal and log.isEnabledFor(logging.INFO))
    with progress.Progress(
        *columns,
        text,
        progress.TimeRemainingColumn(),
        console=console,
        disable=hidden,
        transient=True,
        refresh_per_second=2,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(title, total=total, completed=done, remark="")

        def advance(count: int = 1, remark: str = "") -> None:
            if not hidden:
                bar.update(task, advance=count, remark=f"{remark} {bar.tasks[0].speed or 0:.1f} {unit}/s".strip())

        yield advance
