"""Turns files into face crops on disk, in worker processes."""

import math
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from fas.data.encoding import as_png
from fas.data.looks import short_digest, thumbnail
from fas.data.samples import StoredFace, crop_path
from fas.errors import FasError
from fas.faces.boxes import given_box
from fas.faces.detectors import DETECTORS
from fas.faces.finding import FoundFace, load_detector, look_at_still
from fas.faces.sampling import sample_clip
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
    reason: str | None = None
    picture_look: bytes = b""  # empty for a ready crop
    redetected: bool = False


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
                seen = sample_clip(
                    media, self.settings.frames, lambda frame: self._look(Still(job.path, frame), job.box)
                )
                damage = media.damage
        except FasError as error:
            return FileRecord(error=str(error))
        frames = [self._store(job, part, number, found) for part, (number, found) in enumerate(seen)]
        redetected = any(found.redetected for _, found in seen)
        return FileRecord(frames, not isinstance(media, Still), damage, redetected)

    def _look(self, still: Still, box_source: str) -> _Seen:
        """A box is of the picture at full scale. Without one, the scale that the detector decodes will do."""
        picture = still.picture(None if box_source else DETECTORS[self.settings.detector].least_side)
        box = given_box(picture, box_source) if box_source else None
        is_crop = box_source in READY or self.settings.detector == "none"
        if box_source == "whole" or (is_crop and not box_source):  # nothing to find or to cut
            crop = picture.resize((self.settings.size,) * 2, Image.Resampling.BILINEAR)
            return _Seen((FoundFace((0, 0, *picture.size), math.inf, (0, 0, 1, 1), {"face": crop}),))
        sighting = look_at_still(still, self.settings, _views(self._has_context(box_source)), box)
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
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(as_png(np.asarray(crop)))
        except OSError as error:
            raise FasError(f"could not write {path}: {error.strerror or error}") from error


def crop_files(
    jobs: Sequence[Job], folder: Path, settings: CropSettings, workers: int
) -> Generator[FileRecord, None, None]:
    """A record for each job in turn, once its crops are written."""
    workers = min(workers, len(jobs))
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
