"""Crops of format 1. They are named after their sources' paths, and nothing records what they show."""

import base64
import contextlib
import hashlib
import io
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fas.data.cropping import CROPS, FileRecord, FrameRecord, part_name
from fas.data.journal import appending, read_journal, stamp
from fas.data.looks import short_digest, thumbnail
from fas.data.samples import Content, Sample, StoredFace
from fas.data.store import cache_folder, crop_name, key_of
from fas.errors import FasError
from fas.media.stills import read_image
from fas.progress import progress_bar
from fas.settings.crop import CropSettings
from fas.threads import cpu_count, prefetched

JOURNAL = "journal.jsonl"


def journal_records(samples: Sequence[Sample], folder: Path) -> dict[str, FileRecord]:
    """By path, for the files that are unchanged since format 1 last cropped them."""
    paths = {sample.path: sample for sample in samples}
    latest = {}
    for key, frames, faceless, redetected in read_journal(folder / JOURNAL):
        # The key is the path, the size, the time and the box, with spaces between. Paths may hold spaces too.
        prefixes = (key[:end] for end, letter in enumerate(key) if letter == " ")
        if path := next((prefix for prefix in prefixes if prefix in paths), None):
            latest[path] = key, frames, faceless, redetected
    records = {}
    for path, (key, frames, faceless, redetected) in latest.items():
        status = Path(path).stat()
        if key == f"{path} {status.st_size} {status.st_mtime_ns} {paths[path].box}":
            name = hashlib.sha256(os.fsencode(path)).hexdigest()[:20]
            found = [FrameRecord(number, part_name(name, number), (StoredFace(),)) for number in frames]
            found += [FrameRecord(number) for number in faceless]
            is_clip = frames + faceless != [0]
            records[path] = FileRecord(found, is_clip, redetected=bool(redetected))
    return records


def read_contents(paths: Sequence[str], folder: Path) -> list[Content | None]:
    """What each of the folder's crops shows, or None if it is unreadable. The cache spares reading them again."""
    journal = cache_folder() / "contents" / f"{short_digest(os.fsencode(folder)):x}.jsonl"
    known = {file: (pixels, base64.b64decode(look)) for file, pixels, look in read_journal(journal)}
    stamps = [stamp(path) for path in paths]
    unread = {file: path for file, path in zip(stamps, paths, strict=True) if file not in known}
    read = {}
    with progress_bar("Reading", len(unread), "crops") as advance:
        for file, found in zip(unread, prefetched(_describe, unread.values(), cpu_count()), strict=True):
            if found:
                read[file] = found
            advance()
    known |= read
    with contextlib.suppress(FasError), appending(journal) as add:  # a read-only cache only costs time
        for file, (pixels, look) in read.items():
            add(file, pixels, base64.b64encode(look).decode())
    contents: list[Content | None] = []
    for file in stamps:
        pixels, look = known.get(file, (0, b""))
        contents.append(Content(pixels, pixels, look + look) if look else None)
    return contents


def _describe(path: str) -> tuple[int, bytes] | None:
    try:
        crop = read_image(path)
    except FasError:
        return None
    return short_digest(crop.tobytes()), thumbnail(crop)


def crop_size(sample: Sample) -> int:
    """In bytes, as format 1 would have written the crop. Its runs know their data by these."""
    if not sample.content or sample.content.file == sample.content.pixels:  # it is one of format 1's own
        return Path(sample.path).stat().st_size
    encoded = io.BytesIO()
    read_image(sample.path).save(encoded, "PNG", compress_level=1)
    return encoded.tell()


def cached_folder(manifest: Path, root: Path | None, cropped: bool, crop: CropSettings) -> Path:
    """Where format 1 kept the crops of a raw manifest. A run that began on them resumes on them."""
    names = ("detector", "margin", "size", "min_face", "frames")
    settings = ", ".join(f"{name}={getattr(crop, name)!r}" for name in names)
    key = f"({str(manifest.resolve())!r}, {root!r}, {cropped!r}, CropSettings({settings}))"
    return cache_folder() / hashlib.sha256(key.encode()).hexdigest()[:16]


def with_old_names(records: list[FileRecord], folder: Path, keys: Sequence[str]) -> list[FileRecord]:
    """A file that was moved or touched keeps the crop that format 1 made of it, and so its row of the manifest."""
    new_keys = set(keys)
    paths = sorted(str(path) for path in folder.glob(f"{CROPS}/*/*.png") if key_of(path.name) not in new_keys)
    contents = read_contents(paths, folder)
    names = {content.pixels: crop_name(path) for path, content in zip(paths, contents, strict=True) if content}
    return [
        replace(record, frames=[replace(frame, crop=names.get(frame.pixels, frame.crop)) for frame in record.frames])
        for record in records
    ]
