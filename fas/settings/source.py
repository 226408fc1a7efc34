"""How to read a data set, and which part of it to use."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Split = Literal["train", "dev", "test", "all"]
Level = Literal["video", "frame"]
Polarity = Literal["attack", "bonafide"]  # what a high score means


@dataclass(frozen=True)
class SourceSettings:
    """How to read a manifest or a folder."""

    root: Path | None = None
    """The folder that relative paths start from. By default the manifest's own."""
    bonafide_label: int | None = None
    """Where labels are numbers, the one that means bona fide. Every other is an attack."""
    levels: str | None = None
    """What each level of a folder means, such as subject/label/video. By default it is told from the names."""
    cropped: bool = False
    """The images are face crops already, so no detector runs."""
    skip_bad: bool = False
    """Go on without files that are missing, listed twice or unreadable."""
