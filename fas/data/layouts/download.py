"""Reads a published data set, whose paths follow patterns."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fas.data.layouts.layout import Request
from fas.data.samples import Sample, listing
from fas.errors import FasError
from fas.labels import ATTACK, BONAFIDE
from fas.media.clips import evenly_spaced
from fas.media.folders import PREPARED_MARK, media_files
from fas.progress import log

Fields = dict[str, Any]  # of a Sample. An attack_type makes it an attack
Match = re.Match[str]


def make_sample(path: str, domain: str, fields: Fields) -> Sample:
    """Subjects are named with their data set, since every one numbers its own from 1."""
    subject = f"{domain}/{fields['subject']}" if fields.get("subject") else ""
    label = ATTACK if fields.get("attack_type") else BONAFIDE
    return Sample(path, label, domain, **{**fields, "subject": subject})


@dataclass(frozen=True)
class Download:
    """A layout's `read`. The layout's name becomes the domain.

    Args:
        patterns: for the end of a file's path, each with the function that describes a match.
        ignored: files that the release has but the benchmark does not use.
        lists: reads the release's own lists, given the root and the samples so far, and returns the samples.
        frame_folders: videos come as folders of every frame, to be thinned like video files.
    """

    patterns: dict[str, Callable[[Match], Fields]]
    ignored: str = "(?!)"
    lists: Callable[[Path, list[Sample]], list[Sample]] | None = None
    frame_folders: bool = False

    def describe(self, path: str) -> Fields | None:
        for pattern, describe in self.patterns.items():
            if match := re.search(f"(?:^|/)(?:{pattern})$", path):
                return describe(match)
        return None

    def __call__(self, request: Request) -> list[Sample]:
        root = request.path.resolve()
        samples = []
        strangers = []
        for name in media_files(root):
            if re.search(self.ignored, name):
                continue
            fields = self.describe(f"{root.name}/{name}")
            if fields is None:
                strangers.append(name)
            else:
                samples.append(make_sample(f"{root}/{name}", request.name, fields))
        if self.lists:
            try:
                samples = self.lists(root, samples)
            except (ValueError, LookupError, TypeError) as error:
                raise FasError(f"cannot use the lists of {request.name} under {root}: {error}") from error
        if not samples:
            raise FasError(f"{root} has no file in the layout of {request.name}{listing(strangers, 3)}")
        known = {sample.path for sample in samples}
        warn_left_out(
            [name for name in strangers if f"{root}/{name}" not in known], root, f"are not part of {request.name}"
        )
        return _thinned(samples, request.frames) if self.frame_folders else samples


def warn_left_out(names: list[str], root: Path, reason: str) -> None:
    if names:
        log.warning(f"{len(names):,} files under {root} {reason}, and are left out:{listing(names, 10)}")


def _thinned(samples: list[Sample], frames: int) -> list[Sample]:
    videos = defaultdict(list)
    for sample in samples:
        videos[sample.recording].append(sample)
    return [replace(video[i], frame=str(i)) for video in videos.values() for i in evenly_spaced(len(video), frames)]


def find_lists(root: Path, *names: str) -> list[Path]:
    """Files with these names or patterns, in the root or a few folders down."""
    return [path for name in names for depth in range(4) for path in sorted(root.glob("*/" * depth + name))]


def holds_only(folder: Path, pattern: str) -> bool:
    """Whether all the folders in this one are so named, or all those in the only one that it wraps."""
    for _ in range(3):
        inside = [path for path in folder.glob("[!._]*") if path.is_dir() and not (path / PREPARED_MARK).exists()]
        if inside and all(re.fullmatch(pattern, path.name) for path in inside):
            return True
        if len(inside) != 1:
            break
        folder = inside[0]
    return False
