"""Finds the images and videos under a folder, and says what else was there."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from fas.errors import FasError
from fas.media.formats import STILL_FORMATS, VIDEO_FORMATS, format_at
from fas.progress import log

PREPARED_MARK = "crop.json"

_MEDIA_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".gif", ".avif"),
    *(".heic", ".heif", ".hif", ".dng", ".jxl"),
    *(".mp4", ".mov", ".avi", ".mkv", ".webm", ".m4v", ".mpg", ".mpeg", ".mts", ".wmv", ".3gp", ".hdf5"),
)
_SIDE_FILES = ("", ".txt", ".csv", ".json", ".md", ".face", ".db", ".ini", ".yaml", ".xml", ".pdf")


def has_media_suffix(name: str) -> bool:
    return name.lower().endswith(_MEDIA_SUFFIXES)


def _is_media(folder: str, name: str) -> bool:
    """By its content. One that is only named like a picture counts too, so that it is reported and not overlooked."""
    return has_media_suffix(name) or format_at(Path(folder, name)) in STILL_FORMATS + VIDEO_FORMATS


def _natural(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(12), name)


def media_files(root: Path, skipped: Path | None = None) -> Iterator[str]:
    """Relative paths in natural order, so that frame 10 follows frame 9.

    Links are followed. Hidden files, `skipped`, and folders that `prepare` wrote are passed over.
    """
    if not root.is_dir():
        raise FasError(f"{root} is not a folder")

    def refuse(error: OSError) -> None:
        raise FasError(f"cannot read the folder {error.filename}: {error.strerror}")

    seen = {os.path.realpath(skipped)} if skipped else set()
    others = Counter[str]()
    for folder, folders, files in os.walk(root, onerror=refuse, followlinks=True):
        inside = os.path.relpath(folder, root)
        real = os.path.realpath(folder)
        if inside != "." and (real in seen or PREPARED_MARK in files):
            folders.clear()
            continue
        seen.add(real)  # so that a link back up ends the walk
        folders[:] = sorted((name for name in folders if not name.startswith((".", "__MACOSX"))), key=_natural)
        for name in sorted((name for name in files if not name.startswith(".")), key=_natural):
            if _is_media(folder, name):
                yield name if inside == "." else f"{inside}/{name}"
            elif (suffix := Path(name).suffix.lower()) not in _SIDE_FILES:
                others[suffix] += 1
    if others:
        kinds = ", ".join(f"{count:,} {suffix}" for suffix, count in others.most_common(10))
        log.warning(f"Files under {root} that are no known image or video are left out: {kinds}")
