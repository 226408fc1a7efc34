"""Reads samples from wherever users have them: a manifest, class folders, a download or another project's list."""

from pathlib import Path

from fas.data.layouts.lists import LISTS
from fas.data.layouts.official import OFFICIAL
from fas.data.manifest import read_manifest
from fas.data.samples import Sample
from fas.errors import FasError, require_choice
from fas.settings.crop import CropSettings
from fas.settings.source import SourceSettings

LAYOUTS = {layout.name: layout for layout in OFFICIAL}


def read_source(
    path: Path, source: SourceSettings, layout: str | None = None, frames: int = CropSettings.frames
) -> list[Sample]:
    if not path.exists():
        raise FasError(f"{path} does not exist")
    if layout is None and not path.is_dir():
        return read_manifest(path, source.root, source.bonafide_label)
    layout = layout or "folders"
    require_choice("layout", layout, [*LAYOUTS, *LISTS])
    samples = LAYOUTS[layout].read(path, frames) if layout in LAYOUTS else LISTS[layout](path, source.root)
    if not samples:
        raise FasError(f"{path} lists no files")
    return samples
