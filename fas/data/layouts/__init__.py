"""Reads samples from wherever users have them: a manifest, class folders, a download or another project's list.

To add a layout, add an entry to LAYOUTS. Those of published data sets follow public loaders and list files, and
have been tested on generated trees, not on the real downloads.
"""

from pathlib import Path

from fas.data.layouts import folders, lists, mico, siw, stills, wcs, yolo
from fas.data.layouts.layout import Layout, Request
from fas.data.manifest import one_spelling_each
from fas.data.samples import Sample
from fas.errors import FasError, require_choice
from fas.progress import log
from fas.settings.crop import CropSettings
from fas.settings.source import SourceSettings

LAYOUTS = {
    "manifest": Layout(lists.manifest),
    "folders": Layout(folders.class_folders),
    "yolo": Layout(yolo.yolo, recognises=yolo.is_yolo),
    "roboflow": Layout(yolo.roboflow),
    "lcc-fasd": Layout(stills.LCC_FASD, (1942, 16_885), lambda sample: sample.origin, stills.is_lcc_fasd),
    "nuaa": Layout(stills.NUAA, recognises=stills.is_nuaa),
    "celeba-spoof": Layout(stills.CELEBA_SPOOF),
    "oulu-npu": Layout(mico.OULU_NPU, (990, 3960)),
    "casia-fasd": Layout(mico.CASIA_FASD, (150, 450)),
    "replay-attack": Layout(mico.REPLAY_ATTACK, (200, 1000)),
    "msu-mfsd": Layout(mico.MSU_MFSD, (70, 210)),
    "siw-m": Layout(siw.SIW_M, (660, 968)),
    "siw-mv2": Layout(siw.SIW_MV2, (785, 915)),
    "casia-surf": Layout(wcs.CASIA_SURF, (29_394, 67_190), lambda sample: sample.origin),
    "cefa": Layout(wcs.CEFA, (1500, 4500), lambda sample: None if sample.attack_type == "mask" else sample.recording),
    "wmca": Layout(wcs.WMCA, (347, 1332)),
    "s-adapter-csv": Layout(lists.s_adapter_csv),
    "flip-txt": Layout(lists.flip_txt),
    "ssdg-json": Layout(lists.ssdg_json),
}


def read_source(
    path: Path, source: SourceSettings, layout: str | None = None, frames: int = CropSettings.frames
) -> list[Sample]:
    if not path.exists():
        raise FasError(f"{path} does not exist")
    layout = layout or _layout_of(path, source)
    require_choice("layout", layout, LAYOUTS)
    samples = LAYOUTS[layout].read(Request(layout, path, source, frames))
    if not samples:
        raise FasError(f"{path} lists no files")
    return samples if layout == "manifest" else one_spelling_each(samples)


def _layout_of(path: Path, source: SourceSettings) -> str:
    if not path.is_dir():
        return "yolo" if path.suffix.lower() in (".yaml", ".yml") else "manifest"
    for name, layout in LAYOUTS.items():
        if not source.levels and layout.recognises(path):
            log.info(f"{path} is in the {name} layout")
            return name
    return "folders"
