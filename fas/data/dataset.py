"""Opens manifests for training or evaluation, preparing their raw rows first."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from fas.data import frames
from fas.data.cropping import READY
from fas.data.edits import MANIFEST
from fas.data.groups import with_groups
from fas.data.layouts import read_source
from fas.data.listings import Listing
from fas.data.manifest import one_spelling_each
from fas.data.samples import Sample, in_domain
from fas.data.store import SETTINGS
from fas.errors import FasError
from fas.progress import log
from fas.settings.crop import CropSettings, View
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
    recrop: bool = False,
) -> Dataset:
    """The crops of all the manifests or folders. A row without a domain takes its manifest's name.

    Args:
        crop: how they must be cropped. By default as the prepared ones are, with context if all of them have it.
        view: the one that they must give, if `crop` is given.
        usual: how to crop if there is no `crop`, and nothing is prepared.
        recrop: crop again, where the sources are at hand, what another detector than `crop`'s prepared.
    """
    manifests = [manifest_file(path) for path in paths]
    if not manifests:
        raise FasError("name at least one manifest")
    if len({path.resolve() for path in manifests}) < len(manifests):
        raise FasError("the same manifest is given twice")
    listings = [Listing(path, read_source(path, source), source) for path in manifests]
    crop = crop or _common_crop(listings, usual)
    if recrop:
        listings = [each.for_detector(crop.detector) for each in listings]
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


def _common_crop(listings: Sequence[Listing], usual: CropSettings) -> CropSettings:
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


def _named(sample: Sample, domain: str) -> Sample:
    return sample if sample.domain else replace(sample, domain=domain, domain_is_guessed=True)


def _domain_names(paths: Sequence[Path]) -> list[str]:
    """The files' stems, or their folders' names where the stem says nothing, made distinct."""
    names = [path.resolve().parent.name if path.name == MANIFEST else path.resolve().stem for path in paths]
    return [name if names.count(name) == 1 else f"{name}-{i}" for i, name in enumerate(names, 1)]
