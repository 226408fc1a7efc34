"""A layout says which files under a folder belong to a data set, and what their paths mean."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fas.data.samples import Sample, listing
from fas.errors import FasError
from fas.labels import ATTACK, BONAFIDE
from fas.media.folders import media_files
from fas.media.video import evenly_spaced
from fas.progress import log

Fields = dict[str, Any]  # of a Sample. An attack_type makes it an attack


def make_sample(path: str, domain: str, fields: Fields) -> Sample:
    """Subjects are named with their data set, since every one numbers its own from 1."""
    subject = f"{domain}/{fields['subject']}" if fields.get("subject") else ""
    label = ATTACK if fields.get("attack_type") else BONAFIDE
    return Sample(path, label, domain, **{**fields, "subject": subject})


@dataclass(frozen=True)
class Layout:
    """An official download.

    Args:
        patterns: for the end of a file's path, each with the function that describes a match.
        expected: bona fide and attack recordings in the whole release, where that is known.
        counted: what `expected` counts of a sample, if not its recording. None leaves it out.
        ignored: files that the release has but the benchmark does not use.
        lists: reads the release's own lists, given the root and the samples so far, and returns the samples.
        frame_folders: videos come as folders of every frame, to be thinned like video files.
    """

    name: str
    patterns: dict[str, Callable[[re.Match[str]], Fields]]
    expected: tuple[int, int] | None = None
    ignored: str = "(?!)"
    lists: Callable[[Path, list[Sample]], list[Sample]] | None = None
    frame_folders: bool = False
    counted: Callable[[Sample], Hashable] = lambda sample: sample.recording

    def describe(self, path: str) -> Fields | None:
        for pattern, describe in self.patterns.items():
            if match := re.search(f"(?:^|/)(?:{pattern})$", path):
                return describe(match)
        return None

    def read(self, root: Path, frames: int) -> list[Sample]:
        root, samples, strangers = root.resolve(), [], []
        for name in media_files(root):
            if re.search(self.ignored, name):
                continue
            if (fields := self.describe(f"{root.name}/{name}")) is None:
                strangers.append(name)
            else:
                samples.append(make_sample(f"{root}/{name}", self.name, fields))
        if self.lists:
            try:
                samples = self.lists(root, samples)
            except (ValueError, LookupError, TypeError) as error:
                raise FasError(f"cannot use the lists of {self.name} under {root}: {error}") from error
        if not samples:
            raise FasError(f"{root} has no file in the layout of {self.name}{listing(strangers, 3)}")
        known = {sample.path for sample in samples}
        if strangers := [name for name in strangers if f"{root}/{name}" not in known]:
            log.warning(
                f"{len(strangers):,} files under {root} are not part of {self.name}, "
                f"and are left out:{listing(strangers, 10)}"
            )
        return _thinned(samples, frames) if self.frame_folders else samples


def _thinned(samples: list[Sample], frames: int) -> list[Sample]:
    videos = defaultdict(list)
    for sample in samples:
        videos[sample.recording].append(sample)
    return [replace(video[i], frame=str(i)) for video in videos.values() for i in evenly_spaced(len(video), frames)]


def find_lists(root: Path, *names: str) -> list[Path]:
    """Files with these names or patterns, in the root or a few folders down."""
    return [path for name in names for depth in range(4) for path in sorted(root.glob("*/" * depth + name))]
