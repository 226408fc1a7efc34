"""The data sets of still images: CelebA-Spoof, LCC-FASD and NUAA."""

import json
import re
from dataclasses import replace
from pathlib import Path

from fas.data.layouts.download import Download, Fields, Match, find_lists, holds_only, make_sample
from fas.data.samples import Sample, listing
from fas.errors import FasError
from fas.files import read_text
from fas.labels import SPLITS
from fas.progress import log

CELEBA_TYPES = "unknown photo poster a4 face-mask upper-body-mask region-mask pc pad phone 3d-mask".split()  # noqa: SIM905
NUAA_FORMS = ("Raw", "Face", "Normalized")  # of the same pictures, from the most complete


def _celeba(match: Match) -> Fields:
    split, subject, folder = match.groups()
    return {"split": split, "subject": subject, "attack_type": "unknown" if folder == "spoof" else ""}


def _celeba_lists(root: Path, samples: list[Sample]) -> list[Sample]:
    """Element 40 of each entry is the attack type, and element 43 the label."""
    folders = [path for path in (root / "metas/intra_test", *root.glob("*/metas/intra_test")) if path.is_dir()]
    if not folders:
        raise FasError(f"{root} lacks metas/intra_test, which gives CelebA-Spoof's labels")
    top = folders[0].parents[1]
    listed = {}
    for split in ("train", "test"):
        for name, values in json.loads(read_text(folders[0] / f"{split}_label.json")).items():
            path = f"{top}/{name}"
            kind = CELEBA_TYPES[values[40]] if values[43] else ""
            fields = {"split": split, "subject": name.split("/")[2], "attack_type": kind, "box": f"{path[:-4]}_BB.txt"}
            listed[path] = make_sample(path, "celeba-spoof", fields)
    if unlisted := [sample.path for sample in samples if sample.path not in listed]:
        log.warning(
            f"{len(unlisted):,} images are in none of CelebA-Spoof's label files, "
            f"and are left out:{listing(unlisted, 10)}"
        )
    return list(listed.values())


def _lcc(match: Match) -> Fields:
    """Names run DEVICES_id12_s0_FRAME, but the evaluation split's say nothing."""
    split, folder, stem = match.groups()
    fields = {"split": SPLITS[split], "attack_type": "" if folder == "real" else "spoof"}
    if named := re.fullmatch(r"((?:.*_)?id(\d+)_s\d+)_\d+", stem):
        fields |= {"video": f"{split}/{folder}/{named[1]}", "subject": str(int(named[2]))}
    return fields


def is_lcc_fasd(folder: Path) -> bool:
    return holds_only(folder, "LCC_FASD_(training|development|evaluation)")


def _nuaa(match: Match) -> Fields:
    """Names run ID_glasses_position_session_frame. The third session is the test split."""
    role, form, clip, subject, session = match.groups()
    return {
        "split": "test" if int(session) == 3 else "train",
        "subject": subject,
        "video": f"{role}/{clip}",
        "attack_type": "print" if role == "Imposter" else "",
        "box": "" if form == "Raw" else "whole",
    }


def _nuaa_lists(root: Path, samples: list[Sample]) -> list[Sample]:
    """Keeps one form of the pictures. The lists, where they are, have the last word on the split."""

    def form_of(sample: Sample) -> str:
        return sample.path.split("/")[-3].removeprefix("Client").removeprefix("Imposter")

    present = sorted(set(map(form_of, samples)), key=NUAA_FORMS.index)
    if not present:
        return []
    form = present[0]
    if len(present) > 1:
        log.info(f"NUAA is here in {len(present)} forms of the same pictures. Using Client{form} and Imposter{form}")
    splits: dict[tuple[str, str], str] = {}
    for role in ("Client", "Imposter"):
        for split in ("train", "test"):
            for path in find_lists(root, f"{role.lower()}_{split}_{form.lower()}.txt"):
                stems = re.findall(r"\d+(?:_\d+){4}", read_text(path))
                splits |= {(role, stem): split for stem in stems}
    kept = [sample for sample in samples if form_of(sample) == form]
    keys = [(sample.video.partition("/")[0], Path(sample.path).stem) for sample in kept]
    return [replace(sample, split=splits.get(key, sample.split)) for sample, key in zip(kept, keys, strict=True)]


def is_nuaa(folder: Path) -> bool:
    classes = f"(Client|Imposter)({'|'.join(NUAA_FORMS)})"
    return holds_only(folder, classes) or (
        holds_only(folder, "raw|Detectedface|NormalizedFace") and any(folder.glob("**/Imposter*/"))
    )


CELEBA_SPOOF = Download({r"Data/(train|test)/(\d+)/(live|spoof)/\d+\.(?:jpg|png)": _celeba}, lists=_celeba_lists)
LCC_FASD = Download({r"LCC_FASD_(training|development|evaluation)/(real|spoof|fake)[/_]([^/]+)\.\w+": _lcc})
NUAA = Download(
    {rf"(Client|Imposter)({'|'.join(NUAA_FORMS)})/\d+/((\d+)_\d+_\d+_(\d+))_\d+\.(?:jpg|bmp|png)": _nuaa},
    lists=_nuaa_lists,
)
