"""What is in a manifest, what is wrong with it, and what its pictures look like."""

import contextlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageDraw

from fas.data.dataset import Dataset
from fas.data.layouts import LAYOUTS
from fas.data.samples import Sample
from fas.data.splits import cells, leaks
from fas.errors import FasError
from fas.files import replacing
from fas.labels import NAMES
from fas.media.stills import read_image
from fas.media.video import evenly_spaced
from fas.progress import progress_bar


@dataclass(frozen=True)
class Count:
    domain: str
    label: str
    frames: int
    recordings: int
    expected: int | None  # in the official release: recordings, or for CASIA-SURF frames
    faceless_frames: int
    faceless_recordings: int
    unusable: int  # missing, repeated or unreadable files


def inspect(data: Dataset) -> tuple[list[Count], list[str]]:
    """Counts for each domain and class, and a sentence for each problem. Every crop is opened."""
    unusable = list(data.unusable)
    with progress_bar("Reading", len(data.samples), "crops") as advance:
        for sample in data.samples:
            try:
                read_image(sample.path)
            except FasError as error:
                unusable.append((sample, str(error)))
            advance()
    problems = [why for _, why in unusable] + leaks(data.samples)
    kept, faceless = cells(data.samples), cells(data.faceless)
    bad = Counter((sample.domain, sample.label) for sample, _ in unusable)
    counts = []
    for domain, label in sorted({(domain, label) for domain, _ in (*kept, *faceless, *bad) for label in (0, 1)}):
        frames, empty = kept.get((domain, label), []), faceless.get((domain, label), [])
        recordings = {sample.recording for sample in frames}
        lost = {sample.recording for sample in empty} - recordings
        release = LAYOUTS[domain].expected if domain in LAYOUTS else None
        expected = release[label] if release else None
        counts.append(
            Count(
                domain, NAMES[label], len(frames), len(recordings), expected, len(empty), len(lost), bad[domain, label]
            )
        )
        if expected and expected != (found := len(set(map(LAYOUTS[domain].counted, frames + empty)) - {None})):
            problems.append(f"{domain} has {found:,} {NAMES[label]} items, and its release has {expected:,}")
    return counts, problems


def write_contact_sheet(samples: list[Sample], path: Path, across: int = 12, side: int = 96) -> None:
    """A row of crops for each domain and class."""
    rows, caption = cells(samples), 18
    sheet = Image.new("RGB", (across * side, len(rows) * (side + caption)), "white")
    for row, ((domain, label), members) in enumerate(sorted(rows.items())):
        top = row * (side + caption)
        ImageDraw.Draw(sheet).text((3, top + 2), f"{domain}: {NAMES[label]}", "black", font_size=13)
        for column, index in enumerate(evenly_spaced(len(members), across)):
            with contextlib.suppress(FasError):  # `inspect` reports it
                sheet.paste(read_image(members[index].path).resize((side, side)), (column * side, top + caption))
    with replacing(path) as partial:
        sheet.save(partial, "PNG")
