"""What every layout has in common."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import Path

from fas.data.samples import Sample
from fas.settings.source import SourceSettings


@dataclass(frozen=True)
class Request:
    """What a layout is asked to read."""

    name: str  # of the layout
    path: Path  # a folder or a list file
    settings: SourceSettings
    frames: int  # to keep of each video that comes as a folder of frames


@dataclass(frozen=True)
class Layout:
    """One way in which data lies on disk.

    Args:
        recognises: whether a folder is unmistakably in this layout, so that it need not be named.
        expected: bona fide and attack recordings in the whole release, where that is known.
        counted: what `expected` counts of a sample, if not its recording. None leaves it out.
    """

    read: Callable[[Request], list[Sample]]
    expected: tuple[int, int] | None = None
    counted: Callable[[Sample], Hashable] = lambda sample: sample.recording
    recognises: Callable[[Path], bool] = lambda folder: False
