"""Finds the images and videos under a folder, and says what else was there."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from fas.errors import FasError
from fas.media.stills import is_media
from fas.progress import log

PREPARED_MARK = "crop.json"
_SIDE_FILES = ("", ".txt", ".csv", ".json", ".md", ".face", ".db", ".ini", ".yaml", ".xml", ".pdf")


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

    seen, others = {os.path.realpath(skipped)} if skipped else set(), Counter[str]()
    for folder, folders, files in os.walk(root, onerror=refuse, followlinks=True):
        inside, real = os.path.relpath(folder, root), os.path.realpath(folder)
        if inside != "." and (real in seen or PREPARED_MARK in files):
            folders.clear()
            continue
        seen.add(real)  # so that a link back up ends the walk
        folders[:] = sorted((name for name in folders if not name.startswith((".", "__MACOSX"))), key=_natural)
        for name in sorted((name for name in files if not name.startswith(".")), key=_natural):
            if is_media(name):
                yield name if inside == "." else f"{inside}/{name}"
            elif (suffix := Path(name).suffix.lower()) not in _SIDE_FILES:
                others[suffix] += 1
    if others:
        kinds = ", ".join(f"{count:,} {suffix}" for suffix, count in others.most_common(10))
        log.warning(f"Files under {root} that are no known image or video are left out: {kinds}")
