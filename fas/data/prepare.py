"""Turns images and videos into a folder of face crops with a manifest. It resumes, and keeps the user's edits."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fas.data.cropping import READY
from fas.data.edits import MANIFEST, UNEDITED, write_manifest
from fas.data.frames import (
    SKIPPED,
    crop_frames,
    no_face_anywhere,
    require_some,
    require_tolerated,
    screen,
    write_skipped,
)
from fas.data.layouts import read_source
from fas.data.samples import Sample, as_columns, by_class
from fas.data.store import (
    INDEX,
    SETTINGS,
    content_keys,
    crop_folders,
    crop_name,
    key_of,
    read_index,
    read_settings,
    write_settings,
)
from fas.errors import FasError
from fas.files import locked, require_distinct
from fas.progress import log
from fas.settings.crop import CropSettings
from fas.settings.fields import differences, from_dict
from fas.settings.source import SourceSettings
from fas.tables import read_table

PathLike = str | os.PathLike[str]


def prepare(
    source: PathLike | Sequence[Sample],
    out: PathLike,
    crop: CropSettings | Mapping[str, Any] = CropSettings(),
    *,
    layout: str | None = None,
    workers: int | None = None,
    **reading: Any,
) -> Path:
    """Crops every face of each image, and of evenly spaced frames of each video. Returns the new manifest's path.

    Args:
        source: a manifest, a folder with a folder for each class, an official download, or a list file.
        out: the folder for manifest.csv and the crops.
        crop: how to crop, such as {"frames": 25}.
        layout: the name of an official download's or a list's layout.
        workers: processes. By default one for each CPU.
        reading: root, bonafide_label, cropped and skip_bad, as in `SourceSettings`.
    """
    folder = Path(out).resolve()
    settings = crop if isinstance(crop, CropSettings) else from_dict(CropSettings, crop, "crop.")
    options = from_dict(SourceSettings, reading)
    if workers is not None and workers < 0:
        raise FasError(f"--workers must be 0 or more, not {workers}")
    if isinstance(source, str | os.PathLike):
        listed = read_source(Path(source), options, layout, settings.frames)
        log.info(f"Found {by_class(listed)} files, of {len({sample.recording for sample in listed}):,} recordings")
    else:
        listed = list(source)
    if any(crop_folders(listed)):
        raise FasError("some of these files are crops that are prepared already. Prepare their sources again instead")
    if options.cropped or all(sample.box in READY for sample in listed):
        settings = replace(settings, detector="none")
    if not settings.has_context:
        settings = replace(settings, context=0.0)
    samples, bad = screen(listed)
    require_some(samples, listed)
    require_tolerated(bad, options.skip_bad)
    _require_free(folder)
    if isinstance(source, str | os.PathLike):
        require_distinct(folder / MANIFEST, Path(source))
        require_distinct(folder / SKIPPED, Path(source))
    with locked(folder, wait=True):
        settings = _claim(folder, settings)
        earlier = _listed_crops(folder / UNEDITED) or _listed_crops(folder / MANIFEST)
        _require_same_source(folder, earlier, samples)
        frames = crop_frames(samples, folder, settings, options.skip_bad, workers)
        write_skipped(folder, bad + frames.skipped)
        kept = [row for rows in frames.kept for row in rows]
        if not kept:
            raise no_face_anywhere(folder)
        write_manifest(folder, as_columns(kept), _format_1_crops(folder, kept))
        _remove_superseded(folder, earlier, samples, kept)
    log.info(f"{by_class(kept)} crops are in {folder}")
    return folder / MANIFEST


def _require_free(folder: Path) -> None:
    if not (folder / SETTINGS).exists():
        for name in (MANIFEST, UNEDITED, SKIPPED, INDEX):
            if (folder / name).exists():
                raise FasError(f"{folder} has a {name} that fas did not write. Choose another --out")


def _claim(folder: Path, settings: CropSettings) -> CropSettings:
    """The settings that hold in the folder."""
    if not (folder / SETTINGS).exists():
        write_settings(folder, settings)
        return settings
    version, stored = read_settings(folder)
    if version == 1 and "none" not in (settings.detector, stored.detector):
        log.info(f"{folder} has format 1, and keeps it: tight crops only. Prepare into a new folder to have context")
        settings = replace(settings, detector=stored.detector, context=stored.context)
    if changed := differences(dataclasses.asdict(stored), dataclasses.asdict(settings)):
        raise FasError(f"{folder} holds crops made in another way ({'; '.join(changed)}). Choose another --out")
    return settings


def _listed_crops(path: Path) -> list[tuple[str, str]]:
    """Each row's crop and source."""
    if not path.exists():
        return []
    table = read_table(path, ("path", "label"))
    return list(zip(map(crop_name, table.column("path")), table.column("source"), strict=True))


def _require_same_source(folder: Path, earlier: list[tuple[str, str]], samples: list[Sample]) -> None:
    """Another data set's rows would take the place of all that the manifest has."""
    sources = {source for _, source in earlier if source}
    if not sources or not (folder / MANIFEST).exists() or not sources.isdisjoint(sample.path for sample in samples):
        return
    if read_settings(folder)[0] == 1:  # whose crops do not tell of their sources' content
        moved = {Path(source).name for source in sources}.intersection(Path(sample.path).name for sample in samples)
    else:
        moved = {key_of(crop) for crop, _ in earlier}.intersection(content_keys(samples, folder))
    if not moved:
        raise FasError(f"{folder} holds the crops of other files, such as {min(sources)}. Choose another --out")


def _format_1_crops(folder: Path, kept: list[Sample]) -> set[str]:
    if read_settings(folder)[0] > 1:
        return set()
    indexed = read_index(folder, (key_of(row.path) for row in kept))
    return {row.path for row in kept if key_of(row.path) not in indexed}


def _remove_superseded(folder: Path, earlier: list[tuple[str, str]], samples: list[Sample], kept: list[Sample]) -> None:
    """The crops of what a file held before. Those of a file that is gone stay, since nothing can make them again."""
    present = {sample.path for sample in samples}
    superseded = {key_of(crop) for crop, source in earlier if source in present} - {key_of(row.path) for row in kept}
    if superseded:
        superseded -= {key_of(crop) for crop, _ in _listed_crops(folder / MANIFEST)}
        for record in read_index(folder, superseded).values():
            for name in record.crop_names():
                (folder / name).unlink(missing_ok=True)
