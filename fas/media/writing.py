"""Writes frames as a video that a player shows with their colours, sizes and times."""

from collections.abc import Iterable
from pathlib import Path

from fas.media.clips import Frame
from fas.media.video import write_video


def write_clip(path: Path, frames: Iterable[Frame]) -> None:
    write_video(path, (frame.picture for frame in frames), 25)
