"""What is in a manifest, what is wrong with it, and what its pictures look like."""

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from PIL import Image, ImageDraw

from fas.data.dataset import Dataset, manifest_file, open_dataset
from fas.data.identity import Match, matches, with_both_labels
from fas.data.layouts import LAYOUTS
from fas.data.samples import Sample, listing
from fas.data.splits import cells
from fas.data.store import crop_folders, read_settings
from fas.errors import FasError
from fas.files import adopt, replacing, require_distinct, require_replaceable
from fas.labels import NAMES
from fas.media.clips import evenly_spaced
from fas.media.stills import read_image
from fas.progress import log, progress_bar
from fas.settings.source import SourceSettings

SHEET = "contact sheet"


@dataclass(frozen=True)
class Count:
    domain: str
    label: str
    frames: int
    recordings: int  # with copies and near-identical frames as one
    expected: int | None  # in the official release: recordings, or for CASIA-SURF frames
    faceless_frames: int
    faceless_recordings: int
    unusable: int  # missing, repeated or unreadable files


@dataclass(frozen=True)
class Findings:
    counts: list[Count]  # for each domain and class
    problems: list[str]
    sheet: Path


def check(manifest: Path, reading: SourceSettings, sheet: Path | None = None) -> Findings:
    """Opens every crop, and writes a contact sheet: by default beside the crops, since it shows faces."""
    if sheet:
        require_distinct(sheet, manifest_file(manifest))
        require_replaceable(sheet, SHEET)
    data = open_dataset([manifest], replace(reading, skip_bad=True))
    unusable = data.unusable + _unreadable(data.samples)
    problems = [] if reading.skip_bad else [why for _, why in unusable]
    problems += dict.fromkeys(f"{sample.origin}: {sample.damage}" for sample in data.samples if sample.damage)
    problems += leaks(data.samples)
    problems += _both_labels(data.samples)
    counts = _counts(data, unusable)
    problems += _differences_from_releases(data, counts)
    sheet = sheet or _usual_sheet(data.samples)
    write_contact_sheet(data.samples, sheet)
    return Findings(counts, problems, sheet)


def leaks(samples: Sequence[Sample]) -> list[str]:
    """A sentence for each subject, video and file that lies in more than one split."""
    splits = {name: [sample for sample in samples if sample.split == name] for name in ("dev", "test", "train")}
    found = []
    for first, second in itertools.combinations(splits, 2):
        if not splits[first] or not splits[second]:
            continue
        for sample, match in zip(splits[first], matches(splits[first], splits[second]).tolist(), strict=True):
            if match >= Match.COPY:
                found.append(f"{sample.origin} is in {first}, and the same picture is in {second}")
            elif match == Match.RECORDING:
                found.append(f"video {sample.video} of {sample.domain} is in {first} and {second}")
            elif match == Match.NEAR:
                found.append(f"{sample.origin} is in {first}, and a near-identical frame is in {second}")
            elif match:
                found.append(f"subject {sample.subject} is in {first} and {second}")
    return list(dict.fromkeys(found))


def _both_labels(samples: list[Sample]) -> list[str]:
    """A near copy is only noted: an attack can be made from a live picture."""
    exact = {sample.origin for sample in with_both_labels(samples)}
    if near := {sample.origin for sample in with_both_labels(samples, Match.COPY)} - exact:
        log.warning(f"These attacks look just like a bona fide picture. Check the labels:{listing(sorted(near), 10)}")
    return [f"{name} is an attack, and the same picture is listed as bona fide" for name in sorted(exact)]


def _unreadable(samples: list[Sample]) -> list[tuple[Sample, str]]:
    found = []
    with progress_bar("Reading", len(samples), "crops") as advance:
        for sample in samples:
            try:
                for path in sample.crop_paths():
                    read_image(path)
            except FasError as error:
                found.append((sample, str(error)))
            advance()
    return found


def _counts(data: Dataset, unusable: list[tuple[Sample, str]]) -> list[Count]:
    kept = cells(data.samples)
    faceless = cells(data.faceless)
    bad = cells([sample for sample, _ in unusable])
    counts = []
    for domain in sorted({domain for domain, _ in (*kept, *faceless, *bad)}):
        release = LAYOUTS[domain].expected if domain in LAYOUTS else None
        for label, name in enumerate(NAMES):
            frames = kept.get((domain, label), [])
            empty = faceless.get((domain, label), [])
            lost = {sample.recording for sample in empty} - {sample.recording for sample in frames}
            count = Count(
                domain=domain,
                label=name,
                frames=len(frames),
                recordings=len({sample.scene for sample in frames}),
                expected=release[label] if release else None,
                faceless_frames=len(empty),
                faceless_recordings=len(lost),
                unusable=len(bad.get((domain, label), [])),
            )
            counts.append(count)
    return counts


def _differences_from_releases(data: Dataset, counts: list[Count]) -> list[str]:
    listed = cells(data.samples + data.faceless)
    problems = []
    for count in counts:
        if count.expected:
            members = listed.get((count.domain, NAMES.index(count.label)), [])
            found = len(set(map(LAYOUTS[count.domain].counted, members)) - {None})
            if found != count.expected:
                problems.append(
                    f"{count.domain} has {found:,} {count.label} items, and its release has {count.expected:,}"
                )
    return problems


def _usual_sheet(samples: list[Sample]) -> Path:
    folder = crop_folders(samples[:1])[0]
    assert folder
    sheet = folder / "contact-sheet.png"
    if read_settings(folder)[0] == 1:
        adopt(sheet)
    return sheet


def write_contact_sheet(samples: list[Sample], path: Path, across: int = 12, side: int = 96) -> None:
    """A row of crops for each domain and class."""
    rows = cells(samples)
    caption = 18  # pixels
    sheet = Image.new("RGB", (across * side, len(rows) * (side + caption)), "white")
    for row, ((domain, label), members) in enumerate(sorted(rows.items())):
        top = row * (side + caption)
        ImageDraw.Draw(sheet).text((3, top + 2), f"{domain}: {NAMES[label]}", "black", font_size=13)
        for column, index in enumerate(evenly_spaced(len(members), across)):
            with contextlib.suppress(FasError):  # `check` reports it
                sheet.paste(read_image(members[index].path).resize((side, side)), (column * side, top + caption))
    with replacing(path, SHEET) as partial:
        sheet.save(partial, "PNG")
