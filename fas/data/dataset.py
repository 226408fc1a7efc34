"""Opens manifests for training or evaluation, preparing their raw rows first."""

import dataclasses
import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from fas.data import format_1, frames
from fas.data.cropping import READY
from fas.data.edits import MANIFEST
from fas.data.groups import with_groups
from fas.data.layouts import read_source
from fas.data.manifest import one_spelling_each
from fas.data.samples import Sample, in_domain, listing
from fas.data.store import FORMAT, SETTINGS, cache_folder, crop_folders, read_settings, write_settings
from fas.data.stored import describe
from fas.errors import FasError
from fas.files import locked
from fas.progress import log
from fas.settings.crop import CropSettings, View
from fas.settings.fields import differences
from fas.settings.source import SourceSettings, Split


@dataclass(frozen=True)
class Dataset:
    samples: list[Sample]  # face crops
    crop: CropSettings
    faceless: list[Sample] = field(default_factory=list)  # frames without one: failures to acquire
    unusable: list[tuple[Sample, str]] = field(default_factory=list)  # files that were left out, and why

    @property
    def has_context(self) -> bool:
        return self.crop.has_context

    def where(self, keep: Callable[[Sample], bool]) -> "Dataset":
        return Dataset([s for s in self.samples if keep(s)], self.crop, [s for s in self.faceless if keep(s)])

    def ungrouped(self) -> "Dataset":
        """With recordings known by their names alone, as in format 1."""
        return replace(self, samples=[replace(sample, group="") for sample in self.samples])

    def select(self, domain: str | None, split: Split | None, usual: Split = "test") -> "Dataset":
        """By default the `usual` split where there is one, and otherwise everything."""
        data = self
        if domain is not None:
            in_domain(self.samples, domain)
            data = self.where(lambda sample: sample.domain == domain)
        splits = {sample.split for sample in data.samples}
        if split is None and usual in splits and len(splits) > 1:
            log.info(f"Using the manifest's {usual} split. Pass --split all for every row")
            split = usual
        elif split is None and "test" in splits and len(splits) > 1:
            raise FasError(f"the manifest has a test split but no {usual} split. Say which rows to use with --split")
        if split in (None, "all"):
            return data
        if split not in splits:
            raise FasError(f"the manifest has no rows in the {split} split")
        return data.where(lambda sample: sample.split == split)


def manifest_file(path: str | os.PathLike[str]) -> Path:
    """A prepared folder stands for its manifest."""
    return Path(path, MANIFEST) if Path(path, SETTINGS).is_file() else Path(path)


def open_dataset(
    paths: Sequence[str | os.PathLike[str]],
    source: SourceSettings = SourceSettings(),
    crop: CropSettings | None = None,
    view: View = "context",
    usual: CropSettings = CropSettings(),
) -> Dataset:
    """The crops of all the manifests or folders. A row without a domain takes its manifest's name.

    Args:
        crop: how they must be cropped. By default as the prepared ones are, with context if all of them have it.
        view: the one that they must give, if `crop` is given.
        usual: how to crop if there is no `crop`, and nothing is prepared.
    """
    manifests = [manifest_file(path) for path in paths]
    if not manifests:
        raise FasError("name at least one manifest")
    if len({path.resolve() for path in manifests}) < len(manifests):
        raise FasError("the same manifest is given twice")
    listings = [_Listing(path, source) for path in manifests]
    crop = crop or _common_crop(listings, usual)
    samples, faceless, unusable = [], [], []
    for each, name in zip(listings, _domain_names(manifests), strict=True):
        each.require_view(crop, view)
        kept, skipped = each.open(crop)
        samples += [_named(sample, name) for sample in kept]
        faceless += [_named(sample, name) for sample, why in skipped if why.startswith(frames.NO_FACE)]
        unusable += [(_named(sample, name), why) for sample, why in skipped if not why.startswith(frames.NO_FACE)]
    spelled = one_spelling_each(samples + faceless)
    samples, faceless = spelled[: len(samples)], spelled[len(samples) :]
    return Dataset(with_groups(samples), crop, faceless, unusable)


class _Listing:
    """One manifest's rows: crops of any prepared folders, and raw files."""

    def __init__(self, path: Path, source: SourceSettings) -> None:
        self.path = path
        self.source = source
        self.rows = read_source(path, source)
        self.folders = crop_folders(self.rows)
        self.settings = {folder: read_settings(folder)[1] for folder in dict.fromkeys(self.folders) if folder}
        self.raw = [row for row, folder in zip(self.rows, self.folders, strict=True) if not folder]
        if source.cropped:
            self.raw = [replace(row, box="whole") for row in self.raw]

    @property
    def has_context(self) -> bool:
        has_ready_crops = any(row.box in READY for row in self.raw)
        return not has_ready_crops and all(settings.has_context for settings in self.settings.values())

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
            is_whole = self.path.resolve() == (folder / MANIFEST).resolve()
            skipped += _belonging(frames.read_skipped(folder), samples, is_whole)
        if not samples:
            raise FasError(f"none of the files that {self.path} lists can be used")
        return samples, skipped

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


def _common_crop(listings: Sequence[_Listing], usual: CropSettings) -> CropSettings:
    prepared = [settings for each in listings for settings in each.settings.values()]
    if prepared:
        crop = prepared[0]
    elif all(row.box in READY for each in listings for row in each.raw):
        crop = replace(usual, detector="none")
    else:
        crop = usual
    lacking = [each.path for each in listings if not each.has_context]
    if lacking and len(lacking) < len(listings):
        log.info(f"{lacking[0]} has only tight face crops, so those are used of all the data")
    return replace(crop, context=0.0) if lacking else crop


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


def _named(sample: Sample, domain: str) -> Sample:
    return sample if sample.domain else replace(sample, domain=domain, domain_is_guessed=True)


def _geometry(crop: CropSettings, with_context: bool) -> dict[str, object]:
    """What shapes a crop. How many frames were kept does not."""
    return dataclasses.asdict(crop) | {"frames": None, "context": with_context and crop.context}


def _domain_names(paths: Sequence[Path]) -> list[str]:
    """The files' stems, or their folders' names where the stem says nothing, made distinct."""
    names = [path.resolve().parent.name if path.name == MANIFEST else path.resolve().stem for path in paths]
    return [name if names.count(name) == 1 else f"{name}-{i}" for i, name in enumerate(names, 1)]
