"""A folder of crops, named by the content of the files that they were cut from.

crop.json     the format, the settings, and the versions that ran     crops/   lossless PNG
index.jsonl   what was seen in each content: its frames and faces     .digests the files' digests, to hash each once
"""

import base64
import contextlib
import dataclasses
import hashlib
import importlib.metadata
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from fas.data.cropping import CROPS, READY, FileRecord, FrameRecord, Job, crop_files, part_name
from fas.data.journal import appending, read_journal, stamp
from fas.data.samples import Sample, StoredFace
from fas.errors import FasError
from fas.files import file_digest, read_text, write_file
from fas.media.folders import PREPARED_MARK
from fas.progress import progress_bar
from fas.settings.crop import CropSettings
from fas.settings.fields import from_dict

FORMAT = 2
SETTINGS, INDEX, DIGESTS = PREPARED_MARK, "index.jsonl", ".digests"
PACKAGES = ("facenet-pytorch", "onnxruntime", "pillow", "av")


def cache_folder() -> Path:
    return Path(os.environ.get("FAS_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fas"))


def crop_folders(samples: Sequence[Sample]) -> list[Path | None]:
    """The prepared folder of each sample that is a crop. Its place tells, so a moved or filtered manifest counts."""
    known: dict[str, Path | None] = {}
    folders = []
    for sample in samples:
        above = sample.path.rsplit("/", 2)[0]
        if above not in known:
            folder = Path(above).parent
            known[above] = folder if Path(above).name == CROPS and (folder / SETTINGS).is_file() else None
        folders.append(known[above])
    return folders


def crop_name(path: str) -> str:
    """A crop's path within its folder."""
    return "/".join(path.rsplit("/", 3)[-3:])


def key_of(crop: str) -> str:
    return crop.rpartition("/")[2].partition("-")[0]


def read_settings(folder: Path) -> tuple[int, CropSettings]:
    """The folder's format, and how its crops are cut."""
    try:
        stored = json.loads(read_text(folder / SETTINGS))
        if stored["format"] > FORMAT:
            raise FasError(f"{folder} was prepared by a newer fas (format {stored['format']}). Upgrade fas")
        return stored["format"], from_dict(CropSettings, {"context": 0.0} | stored["crop"])
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise FasError(f"{folder / SETTINGS} is damaged, or was not written by fas: {error}") from error


def write_settings(folder: Path, settings: CropSettings) -> None:
    versions = {}
    for name in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    stored = {"format": FORMAT, "crop": dataclasses.asdict(settings), "versions": versions}
    write_file(folder / SETTINGS, json.dumps(stored, indent=2))


def read_index(folder: Path, wanted: Iterable[str]) -> dict[str, FileRecord]:
    """The records of those keys that the folder has."""
    keys = set(wanted)
    return {key: _decode(key, *values) for key, *values in read_journal(folder / INDEX) if key in keys}


def content_keys(samples: Sequence[Sample], folder: Path) -> list[str]:
    """A name for what each sample will be cropped to: its file's digest, and then its box's. Empty if unreadable."""
    known = dict(read_journal(folder / DIGESTS))
    keys = []
    with appending(folder / DIGESTS) as add, progress_bar("Reading", len(samples), "files") as advance:
        for sample in samples:
            try:
                file = stamp(sample.path)
                if file not in known:
                    known[file] = file_digest(sample.path)[:20]
                    add(file, known[file])
                keys.append(known[file] + _box_key(sample.box))
            except OSError:
                keys.append("")
            advance()
    return keys


def crop_missing(
    samples: Sequence[Sample], keys: Sequence[str], folder: Path, settings: CropSettings, workers: int
) -> list[FileRecord]:
    """The record of each sample. Only content that the folder lacks is cropped, and each once."""
    records = read_index(folder, keys)
    records[""] = FileRecord()
    jobs: dict[str, Job] = {}
    for sample, key in zip(samples, keys, strict=True):
        if key not in records or not has_crops(folder, records[key]):
            jobs.setdefault(key, Job(sample.path, sample.box, key, overwrite=key not in records))
    if jobs:
        with (
            appending(folder / INDEX) as add,
            progress_bar("Cropping", len(samples), "files", len(samples) - len(jobs)) as advance,
            contextlib.closing(crop_files(list(jobs.values()), folder, settings, workers)) as results,
        ):
            for key, record in zip(jobs, results, strict=True):
                records[key] = record
                if not record.error:  # which is tried again next time
                    add(key, *_encode(record))
                advance()
    return [
        records[key] if key else FileRecord(error=f"cannot open {sample.path}")
        for sample, key in zip(samples, keys, strict=True)
    ]


def has_crops(folder: Path, record: FileRecord) -> bool:
    return all(os.path.exists(f"{folder}/{name}") for name in record.crop_names())  # noqa: PTH110


def _box_key(box: str) -> str:
    if not box:
        return ""
    is_file = box not in READY and Path(box).is_file()
    return (file_digest(box) if is_file else hashlib.sha256(box.encode()).hexdigest())[:8]


def _encode(record: FileRecord) -> list[Any]:
    frames: list[Any] = []
    for frame in record.frames:
        faces = [[face.room, *face.box_in_context] if face.has_context else [] for face in frame.faces]
        frames.append([frame.number, faces, frame.pixels, base64.b64encode(frame.look).decode(), frame.reason])
    return [frames, record.is_clip, record.damage, record.redetected]


def _decode(key: str, frames: list[Any], is_clip: bool, damage: str, redetected: bool) -> FileRecord:
    decoded = []
    for part, (number, faces, pixels, look, reason) in enumerate(frames):
        stored = tuple(StoredFace(face[0], tuple(face[1:])) if face else StoredFace() for face in faces)
        crop = part_name(key, part) if faces else ""
        decoded.append(FrameRecord(number, crop, stored, pixels, base64.b64decode(look), reason))
    return FileRecord(decoded, is_clip, damage, redetected)
