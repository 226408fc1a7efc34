"""One manifest's rows, which may be crops of any prepared folders and raw files, and how they become samples."""

import dataclasses
import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fas.data import format_1, frames
from fas.data.cropping import READY
from fas.data.edits import MANIFEST
from fas.data.samples import Sample, listing
from fas.data.store import FORMAT, SETTINGS, cache_folder, crop_folders, key_of, read_settings, write_settings
from fas.data.stored import describe
from fas.errors import FasError
from fas.files import file_digest, locked
from fas.progress import log
from fas.settings.crop import CropSettings, View
from fas.settings.fields import differences
from fas.settings.source import SourceSettings


class Listing:
    def __init__(self, path: Path, rows: list[Sample], source: SourceSettings) -> None:
        self.path = path
        self.source = source
        self.rows = rows
        self.folders = crop_folders(self.rows)
        self.settings = {folder: read_settings(folder)[1] for folder in dict.fromkeys(self.folders) if folder}
        self.raw = [row for row, folder in zip(self.rows, self.folders, strict=True) if not folder]
        if source.cropped:
            self.raw = [replace(row, box="whole") for row in self.raw]

    @property
    def has_context(self) -> bool:
        has_ready_crops = any(row.box in READY for row in self.raw)
        return not has_ready_crops and all(settings.has_context for settings in self.settings.values())

    def for_detector(self, detector: str) -> "Listing":
        """With the sources in place of crops that another detector cut, if they are all as they were then."""
        others = [folder for folder, settings in self.settings.items() if _differ(settings.detector, detector)]
        if not others or self.source.cropped:
            return self
        rows = []
        sources: dict[str, Sample] = {}
        for row, folder in zip(self.rows, self.folders, strict=True):
            if folder not in others:
                rows.append(row)
            elif row.source not in sources:
                if not Path(row.source).is_file() or file_digest(row.source)[:20] != key_of(row.path)[:20]:
                    return self
                sources[row.source] = replace(row, path=row.source, source="")
        for folder in filter(self._is_manifest_of, others):
            for row, why in frames.read_skipped(folder):
                if why.startswith(frames.NO_FACE) and Path(row.path).is_file():
                    sources.setdefault(row.path, row)
        log.info(f"Cropping the sources of {self.path} again, since this run's detector is {detector}")
        return Listing(self.path, [*rows, *sources.values()], self.source)

    def require_view(self, crop: CropSettings, view: View) -> None:
        needs_context = view == "context" and crop.has_context
        if needs_context and not self.has_context:
            raise FasError(
                f"{self.path} has only tight face crops, and this run looks at a face's surroundings too. "
                "Give it the whole frames, or prepare those into a new folder"
            )
        for settings in self.settings.values():
            if changed := differences(_geometry(settings, needs_context), _geometry(crop, needs_context)):
                raise FasError(
                    f"{self.path} was cropped in another way than is needed here: its {'; its '.join(changed)}"
                )
            if _differ(settings.detector, crop.detector):
                log.warning(
                    f"The faces of {self.path} were found by {settings.detector}, and this run's detector is "
                    f"{crop.detector}, so predict's scores will differ a little"
                )
        if crop.detector == "none" and any(not row.box for row in self.raw):
            raise FasError(
                "only ready face crops fit here, since no detector made the others. "
                f"If {self.path} lists such crops, pass --cropped"
            )

    def open(self, crop: CropSettings) -> tuple[list[Sample], frames.Skipped]:
        """The crops in the manifest's order, and what has none."""
        cropped, skipped = self._crop_raw_rows(crop) if self.raw else ({}, [])
        rows = []
        for row, folder in zip(self.rows, self.folders, strict=True):
            rows += [row] if folder else cropped.pop(row.path, [])
        samples, missing = describe(rows, crop.has_context)
        if missing and not self.source.skip_bad:
            names = listing([sample.path for sample in missing])
            raise FasError(f"{len(missing):,} crops of {self.path} are missing. Run `fas prepare` again:{names}")
        skipped += [(sample, f"missing: {sample.path}") for sample in missing]
        for folder in self.settings:
            skipped += _belonging(frames.read_skipped(folder), samples, self._is_manifest_of(folder))
        if not samples:
            raise FasError(f"none of the files that {self.path} lists can be used")
        return samples, skipped

    def _is_manifest_of(self, folder: Path) -> bool:
        return self.path.resolve() == (folder / MANIFEST).resolve()

    def _crop_raw_rows(self, crop: CropSettings) -> tuple[dict[str, list[Sample]], frames.Skipped]:
        """Into the cache, not the run folder, which gets shared: the crops show people."""
        good, bad = frames.screen(self.raw)
        if not self.settings:
            frames.require_some(good, self.raw)
        frames.require_tolerated(bad, self.source.skip_bad)
        folder = self._cache_folder(crop)
        with locked(folder, wait=True):
            if not (folder / SETTINGS).exists():
                write_settings(folder, crop)
            found = frames.crop_frames(good, folder, crop, self.source.skip_bad)
            frames.write_skipped(folder, bad + found.skipped)
        if not self.settings and not any(found.kept):
            raise frames.no_face_anywhere(folder)
        cropped = {
            file.path: [replace(row, path=f"{folder}/{row.path}") for row in rows]
            for file, rows in zip(good, found.kept, strict=True)
        }
        return cropped, bad + found.skipped

    def _cache_folder(self, crop: CropSettings) -> Path:
        earlier = format_1.cached_folder(self.path, self.source.root, self.source.cropped, crop)
        if not crop.has_context and (earlier / SETTINGS).exists():
            return earlier.resolve()
        key = repr((FORMAT, str(self.path.resolve()), crop))
        return cache_folder().resolve() / hashlib.sha256(key.encode()).hexdigest()[:16]


def _belonging(skipped: frames.Skipped, kept: Sequence[Sample], is_whole: bool) -> frames.Skipped:
    """A faceless frame follows the rest of its video, through the user's edits and into a filtered manifest."""

    def place(sample: Sample) -> tuple[str, str]:
        return sample.video, sample.origin.rpartition("/")[0]

    if not skipped:
        return []
    by_file = {sample.origin: sample for sample in kept}
    by_name: dict[tuple[str, str], dict[tuple[str, ...], Sample]] = defaultdict(dict)
    for sample in kept:
        if sample.video:
            by_name[place(sample)][sample.recording] = sample
    found = []
    for sample, why in skipped:
        namesakes = list(by_name.get(place(sample), {}).values()) if is_whole else []
        relative = by_file.get(sample.path) or (namesakes[0] if len(namesakes) == 1 else None)
        if relative and why.startswith(frames.NO_FACE):
            found.append((replace(relative, path=sample.path, source="", frame=sample.frame, content=None), why))
        elif is_whole:
            found.append((sample, why))
    return found


def _differ(detector: str, other: str) -> bool:
    return detector != other and "none" not in (detector, other)


def _geometry(crop: CropSettings, with_context: bool) -> dict[str, object]:
    """What shapes a crop. How many frames were kept does not, and detectors agree closely on a face's box."""
    detector = "none" if crop.detector == "none" else "a face detector"
    return dataclasses.asdict(crop) | {"detector": detector, "frames": None, "context": with_context and crop.context}
