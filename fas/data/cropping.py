"""Turns files into face crops on disk, in worker processes."""

import multiprocessing
import os
import signal
import threading
import zlib
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from fas.data.looks import short_digest, thumbnail
from fas.data.samples import StoredFace, crop_path
from fas.errors import FasError
from fas.faces.crops import given_box
from fas.faces.finding import FoundFace, load_detector, look_at, look_at_still, sample_clip
from fas.media.opening import open_media
from fas.media.stills import Still
from fas.settings.crop import VIEWS, CropSettings, View

CROPS = "crops"
READY = ("whole", "trim")  # the boxes of images that are face crops already
JOBS_AHEAD = 8  # for each worker


class Job(NamedTuple):
    path: str
    box: str
    key: str  # names the crops
    overwrite: bool  # crops that are there may have been cut short by a crash


@dataclass(frozen=True, slots=True)
class FrameRecord:
    """What was seen in a still, or in one part of a clip."""

    number: int
    crop: str = ""  # the tight crop of the largest face, within the folder. Empty if there is no face
    faces: tuple[StoredFace, ...] = ()
    pixels: int = 0
    look: bytes = b""
    reason: str = ""  # why there is no face


@dataclass(frozen=True, slots=True)
class FileRecord:
    """What became of one file."""

    frames: list[FrameRecord] = field(default_factory=list)
    is_clip: bool = False
    damage: str = ""
    redetected: bool = False  # its given box was unusable
    error: str = ""

    def crop_names(self) -> list[str]:
        return [
            crop_path(frame.crop, view, number)
            for frame in self.frames
            for number, face in enumerate(frame.faces)
            for view in _views(face.has_context)
        ]


class _Seen(NamedTuple):
    faces: tuple[FoundFace, ...]
    reason: str | None
    picture_look: bytes
    redetected: bool


def part_name(key: str, part: int) -> str:
    return f"{CROPS}/{key[:2]}/{key}-{part}.png"


def _views(has_context: bool) -> Sequence[View]:
    return VIEWS if has_context else ("face",)


@dataclass(frozen=True)
class Cropper:
    folder: Path
    settings: CropSettings
    threads: int  # that decode a video

    def __call__(self, job: Job) -> FileRecord:
        try:
            media = open_media(job.path, threads=self.threads)
            if isinstance(media, Still):
                seen, damage = [(0, self._look(media, job.box))], ""
            else:
                seen = sample_clip(media, self.settings.frames, lambda picture: self._look(picture, job.box))
                damage = media.damage
        except FasError as error:
            return FileRecord(error=str(error))
        frames = [self._store(job, part, number, found) for part, (number, found) in enumerate(seen)]
        redetected = any(found.redetected for _, found in seen)
        return FileRecord(frames, not isinstance(media, Still), damage, redetected)

    def _look(self, media: Still | Image.Image, box_source: str) -> _Seen:
        picture = media.picture() if isinstance(media, Still) else media
        box = given_box(picture, box_source) if box_source else None
        views = _views(self._has_context(box_source))
        if isinstance(media, Still):
            sighting = look_at_still(media, self.settings, views, box)
        else:
            sighting = look_at(media, self.settings, views, box)
        is_crop = box_source in READY or self.settings.detector == "none"
        picture_look = b"" if is_crop else thumbnail(picture)
        return _Seen(sighting.faces, sighting.reason, picture_look, bool(box_source) and not box)

    def _has_context(self, box_source: str) -> bool:
        return self.settings.has_context and box_source not in READY

    def _store(self, job: Job, part: int, number: int, seen: _Seen) -> FrameRecord:
        if not seen.faces:
            return FrameRecord(number, reason=seen.reason or "")
        name = part_name(job.key, part)
        for index, face in enumerate(seen.faces):
            for view, crop in face.crops.items():
                self._write(crop, self.folder / crop_path(name, view, index), job.overwrite)
        if self._has_context(job.box):
            faces = tuple(StoredFace(face.room, face.box_in_context) for face in seen.faces)
        else:
            faces = (StoredFace(),) * len(seen.faces)
        crop = seen.faces[0].crops["face"]
        face_look = thumbnail(crop)
        look = (seen.picture_look or face_look) + face_look
        return FrameRecord(number, name, faces, short_digest(crop.tobytes()), look)

    def _write(self, crop: Image.Image, path: Path, overwrite: bool) -> None:
        if not overwrite and path.exists():
            return
        # Run-length coding gives smaller files, but a format 1 run knows its crops by their sizes.
        strategy = zlib.Z_RLE if self.settings.has_context else -1
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            crop.save(path, "PNG", compress_level=1, compress_type=strategy, icc_profile=None)
        except OSError as error:
            raise FasError(f"could not write {path}: {error.strerror or error}") from error


def crop_files(
    jobs: Sequence[Job], folder: Path, settings: CropSettings, workers: int
) -> Generator[FileRecord, None, None]:
    """A record for each job in turn, once its crops are written."""
    workers = min(workers, len(jobs))
    if any(job.box not in READY for job in jobs):
        load_detector(settings)
    if workers <= 1:
        yield from map(Cropper(folder, settings, threads=0), jobs)
        return
    cropper = Cropper(folder, settings, threads=1)
    pending: deque[Future[FileRecord]] = deque()
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker)
    try:
        for job in jobs:
            pending.append(pool.submit(cropper, job))
            if len(pending) > JOBS_AHEAD * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool:
        raise FasError("a worker was killed, perhaps for want of memory. Repeat with fewer --workers") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker() -> None:
    """The parent answers Ctrl-C, and its workers end with it however it ends."""

    def end_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_parent, daemon=True).start()
