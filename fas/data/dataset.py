"""Opens manifests for training or evaluation, preparing the raw ones first."""

import dataclasses
import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from fas.data.layouts import read_source
from fas.data.manifest import read_manifest
from fas.data.prepare import (
    MANIFEST,
    NO_FACE,
    SETTINGS,
    SKIPPED,
    cache_folder,
    prepare,
    prepared_folders,
    read_crop_settings,
)
from fas.data.samples import Sample, in_domain, listing
from fas.errors import FasError
from fas.files import read_text
from fas.progress import log
from fas.settings.crop import CropSettings
from fas.settings.fields import differences
from fas.settings.source import SourceSettings, Split
from fas.tables import read_table


@dataclass(frozen=True)
class Dataset:
    samples: list[Sample]  # face crops
    crop: CropSettings
    faceless: list[Sample] = field(default_factory=list)  # frames without one: failures to acquire
    unusable: list[tuple[Sample, str]] = field(default_factory=list)  # files that were left out, and why

    def where(self, keep: Callable[[Sample], bool]) -> "Dataset":
        return Dataset([s for s in self.samples if keep(s)], self.crop, [s for s in self.faceless if keep(s)])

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


def read_skipped(manifest: Path) -> list[tuple[Sample, str]]:
    """The rows that `prepare` left out of this manifest, each with its reason."""
    path = manifest.with_name(SKIPPED)
    if manifest.name != MANIFEST or not path.exists() or read_text(path).count("\n") < 2:
        return []
    return list(zip(read_manifest(path), read_table(path, ["reason"]).column("reason"), strict=True))


def open_dataset(paths: Sequence[Path], source: SourceSettings, crop: CropSettings | None = None) -> Dataset:
    """The crops of all the manifests or folders. A row without a domain takes its manifest's name.

    Args:
        crop: how they must be cropped. By default, as the prepared ones are.
    """
    if not paths:
        raise FasError("name at least one manifest")
    paths = [path / MANIFEST if (path / SETTINGS).is_file() else path for path in paths]
    if len({path.resolve() for path in paths}) < len(paths):
        raise FasError("the same manifest is given twice")
    listed = [read_source(path, source) for path in paths]
    found = [[read_crop_settings(folder) for folder in prepared_folders(samples)] for samples in listed]
    crop = crop or next(
        (each[0] for each in found if each), CropSettings(detector="none" if source.cropped else "mtcnn")
    )
    data = Dataset([], crop)
    for path, name, samples, settings in zip(paths, _domain_names(paths), listed, found, strict=True):
        for other in settings:
            if changed := differences(_geometry(other), _geometry(crop)):
                raise FasError(f"{path} was cropped in another way than is needed here: its {'; its '.join(changed)}")
        if not settings:
            path = _prepare_in_cache(path, samples, source, crop)
            samples = read_manifest(path)
        elif missing := [sample.path for sample in samples if not os.path.exists(sample.path)]:  # noqa: PTH110
            raise FasError(f"{len(missing):,} crops of {path} are missing. Run `fas prepare` again:{listing(missing)}")
        data.samples.extend(_named(sample, name) for sample in samples)
        for sample, why in read_skipped(path):
            if why == NO_FACE:
                data.faceless.append(_named(sample, name))
            else:
                data.unusable.append((_named(sample, name), why))
    return data


def _named(sample: Sample, domain: str) -> Sample:
    return sample if sample.domain else replace(sample, domain=domain)


def _geometry(crop: CropSettings) -> dict[str, object]:
    """What shapes a crop. How many frames were kept does not."""
    return dataclasses.asdict(crop) | {"frames": None}


def _domain_names(paths: Sequence[Path]) -> list[str]:
    """The files' stems, or their folders' names where the stem says nothing, made distinct."""
    names = [path.resolve().parent.name if path.name == MANIFEST else path.resolve().stem for path in paths]
    return [name if names.count(name) == 1 else f"{name}-{i}" for i, name in enumerate(names, 1)]


def _prepare_in_cache(path: Path, samples: list[Sample], source: SourceSettings, crop: CropSettings) -> Path:
    """Not in the run folder, which gets shared: the crops show people."""
    if source.cropped:
        samples = [replace(sample, box="whole") for sample in samples]
    elif crop.detector == "none":
        raise FasError(
            "only ready face crops fit here, since no detector made the others. "
            f"If {path} lists such crops, pass --cropped"
        )
    key = hashlib.sha256(repr((str(path.resolve()), source.root, source.cropped, crop)).encode()).hexdigest()[:16]
    return prepare(samples, cache_folder() / key, crop, source.skip_bad)
