"""The official downloads. To add one, add a Layout to OFFICIAL.

These follow public loaders and list files. They have been tested on generated trees, not on the real downloads.
"""

import json
import re
from dataclasses import replace
from pathlib import Path

from fas.data.layouts.layout import Fields, Layout, find_lists, make_sample
from fas.data.manifest import SPLITS
from fas.data.samples import Sample, listing
from fas.errors import FasError
from fas.files import read_text
from fas.progress import log

Match = re.Match[str]


def _oulu(m: Match) -> Fields:
    kind, instrument = {"1": ("", ""), "2": ("print", 1), "3": ("print", 2), "4": ("replay", 1), "5": ("replay", 2)}[
        m[4]
    ]
    return {
        "split": m[1].lower(),
        "video": m[2],
        "subject": m[3],
        "attack_type": kind,
        "instrument": f"{kind}{instrument}",
    }


def _casia_fasd(m: Match) -> Fields:
    """Subject numbers restart in the test folder. HR_2 is an attack, though 2 is bona fide."""
    group = int(m[3][3:]) - 1 if m[3].startswith("HR_") else (int(m[3]) - 1) // 2
    kind, instrument = [("", ""), ("print", "warped-photo"), ("print", "cut-photo"), ("replay", "video")][group]
    subject = f"{m[1]}-{int(m[2])}"
    return {
        "split": m[1],
        "subject": subject,
        "video": f"{subject}/{m[3]}",
        "attack_type": kind,
        "instrument": instrument,
    }


def _replay_attack(m: Match) -> Fields:
    """fixed/ and hand/ hold the same names. Only attack_print is paper, whatever else says "photo"."""
    kind = {None: "", "print": "print"}.get(m[3], "replay")
    return {"split": SPLITS[m[1]], "video": m[2], "subject": m[4], "attack_type": kind, "instrument": m[3] or ""}


def _msu(m: Match) -> Fields:
    kind = {None: "", "printed_photo": "print"}.get(m[3], "replay")
    return {"video": m[1], "subject": str(int(m[2])), "attack_type": kind, "instrument": m[3] or ""}


def _msu_lists(root: Path, samples: list[Sample]) -> list[Sample]:
    """The lists have two-digit subjects, and the file names three."""
    splits: dict[str, str] = {}
    for split in ("train", "test"):
        if not (lists := find_lists(root, f"{split}_sub_list.txt")):
            raise FasError(f"{root} lacks {split}_sub_list.txt, which gives MSU-MFSD's split")
        splits |= {f"msu-mfsd/{int(number)}": split for number in re.findall(r"\d+", read_text(lists[0]))}
    return [replace(sample, split=splits.get(sample.subject, "")) for sample in samples]


SIW_MV2_PREFIXES = {  # in the lists -> the folder
    "Live": "",
    "Paper": "Print",
    "Replay": "Replay",
    "Makeup_Co": "Makeup_Cosmetic",
    "Makeup_Im": "Makeup_Impersonation",
    "Makeup_Ob": "Makeup_Obfuscation",
    "Mask_Mann": "Mannequin",
    "Mask_Silicone": "Silicone",
    "Mask_Half": "Mask_HalfMask",
    "Mask_Paper": "Mask_PaperMask",
    "Mask_Trans": "Mask_TransparentMask",
    "Partial_Eye": "Partial_Eye",
    "Partial_Mouth": "Partial_Mouth",
    "Partial_Funnyeye": "Partial_FunnyeyeGlasses",
    "Partial_Paperglass": "Partial_PaperGlasses",
}


def _siw_mv2_lists(root: Path, samples: list[Sample]) -> list[Sample]:
    """The training list repeats names on purpose. A listed video that is absent comes back as a missing file."""
    splits = {
        name: path.name.partition("list")[0]
        for path in find_lists(root, "t*list_live.txt", "t*list_all.txt")
        for name in read_text(path).split()
    }
    found = [replace(sample, split=splits.get(sample.video, "")) for sample in samples]
    for name in sorted(set(splits) - {sample.video for sample in samples}):
        kind = SIW_MV2_PREFIXES.get(name.rpartition("_")[0], "unknown")
        fields = {"video": name, "attack_type": kind, "split": splits[name]}
        found.append(make_sample(str(root / (f"Spoof/{kind}" if kind else "Live") / f"{name}.mov"), "siw-mv2", fields))
    return found


CELEBA_TYPES = "unknown photo poster a4 face-mask upper-body-mask region-mask pc pad phone 3d-mask".split()  # noqa: SIM905


def _celeba(m: Match) -> Fields:
    return {"split": m[1], "subject": m[2], "attack_type": "unknown" if m[3] == "spoof" else ""}


def _celeba_lists(root: Path, samples: list[Sample]) -> list[Sample]:
    """Element 40 of each entry is the attack type, and element 43 the label."""
    entries = {}
    for split in ("train", "test"):
        if not (
            lists := [path for path in (root / "metas/intra_test", *root.glob("*/metas/intra_test")) if path.is_dir()]
        ):
            raise FasError(f"{root} lacks metas/intra_test, which gives CelebA-Spoof's labels")
        for name, values in json.loads(read_text(lists[0] / f"{split}_label.json")).items():
            entries[f"{lists[0].parents[1]}/{name}"] = (
                split,
                name.split("/")[2],
                CELEBA_TYPES[values[40]] if values[43] else "",
            )
    if unlisted := [sample.path for sample in samples if sample.path not in entries]:
        log.warning(
            f"{len(unlisted):,} images are in none of CelebA-Spoof's label files, "
            f"and are left out:{listing(unlisted, 10)}"
        )
    return [
        make_sample(
            path,
            "celeba-spoof",
            {"split": split, "subject": subject, "attack_type": kind, "box": f"{path[:-4]}_BB.txt"},
        )
        for path, (split, subject, kind) in entries.items()
    ]


def _surf(m: Match) -> Fields:
    kind, instrument = ("", "") if m[3] == "real" else ("print", m[3])
    fields = {"split": SPLITS[m[1].lower()], "subject": m[2], "video": f"{m[2]}/{m[3]}"}
    return fields | {"attack_type": kind, "instrument": instrument, "box": "trim"}


def _challenge_type(label: str, attack_type: str, path: Path) -> str:
    if label not in ("0", "1"):
        raise ValueError(f"{path.name} has the label {label!r}, not 0 or 1")
    return "" if label == "1" else attack_type


def _surf_lists(root: Path, samples: list[Sample]) -> list[Sample]:
    """The challenge release's Val and Testing are anonymous. Their lists call bona fide 1."""
    known = {sample.path for sample in samples}
    for path in find_lists(root, "val_private_list.txt", "test_private_list.txt"):
        for colour, *_, label in map(str.split, filter(str.strip, read_text(path).splitlines())):
            fields = {
                "split": SPLITS[path.name.partition("_")[0]],
                "attack_type": _challenge_type(label, "print", path),
                "box": "trim",
            }
            if str(path.parent / colour) not in known:
                samples.append(make_sample(str(path.parent / colour), "casia-surf", fields))
    return samples


def _cefa(m: Match) -> Fields:
    """A subject is an ethnicity and a number."""
    kind, instrument = {"1": ("", ""), "2": ("print", "cloth"), "3": ("print", "photo"), "4": ("replay", "screen")}[
        m[4]
    ]
    split = "train" if int(m[3]) < 200 else "dev" if int(m[3]) < 300 else "test"
    return {
        "video": m[1],
        "subject": f"{m[2]}-{m[3]}",
        "split": split,
        "attack_type": kind,
        "instrument": instrument,
        "box": "trim",
    }


def _cefa_mask(m: Match) -> Fields:
    """The last field of a mask clip is its lighting, so a final 1 is still an attack."""
    return {
        "video": f"{m[1]}/{m[3]}",
        "subject": f"{m[1]}-{m[2]}",
        "attack_type": "mask",
        "instrument": m[1].lower(),
        "box": "trim",
    }


def _cefa_lists(root: Path, samples: list[Sample]) -> list[Sample]:
    """The challenge release's dev folders are anonymous. Their lists call bona fide 1."""
    known = {sample.path for sample in samples}
    for path in find_lists(root, "4@?_dev_ref.txt"):
        for folder, label in map(str.split, filter(str.strip, read_text(path).splitlines())):
            fields = {
                "split": "dev",
                "video": folder,
                "attack_type": _challenge_type(label, "unknown", path),
                "box": "trim",
            }
            frames = sorted((path.parent / folder / "profile").glob("*.jpg")) or [path.parent / folder]
            samples += [make_sample(str(frame), "cefa", fields) for frame in frames if str(frame) not in known]
            known |= set(map(str, frames))
    return samples


WMCA_CATEGORIES = {  # type, then instruments. The type digit alone is not the category
    "fake-head": r"2_0[1-7]",
    "flexible-mask": r"2_(18|7[5-9]|[89]\d)",
    "glasses": r"1_(01|0[4-7]|1[56])",
    "paper-mask": r"2_(0[89]|1[01])",
    "replay": r"3_(05|10|15)|4_\d\d",
    "print": r"3_(0\d|1[1-4])",
    "rigid-mask": r"1_(02|1[34])|2_1[2-7]",
    "": r"0_\d\d",
    "unknown": r".*",
}


def _wmca(m: Match) -> Fields:
    kind = next(name for name, codes in WMCA_CATEGORIES.items() if re.fullmatch(codes, m[3]))
    return {"video": m[1], "subject": m[2], "attack_type": kind, "instrument": m[3] if kind else "", "box": "trim"}


def _wmca_lists(root: Path, samples: list[Sample]) -> list[Sample]:
    """The grandtest protocol, if it is there: path, label, attack type and split, with no header."""
    rows = [line.split(",") for path in find_lists(root, "*[Gg]randtest*.csv") for line in read_text(path).split()]
    splits = {row[0].rpartition("/")[2].removesuffix(".hdf5"): SPLITS[row[3]] for row in rows}
    return [replace(sample, split=splits.get(sample.video, "")) for sample in samples]


OFFICIAL = (
    Layout("oulu-npu", {r"(Train|Dev|Test)_files/([1-6]_[1-3]_(\d\d)_([1-5]))\.avi": _oulu}, (990, 3960)),
    Layout("casia-fasd", {r"(train|test)_release/(\d+)/([1-8]|HR_[1-4])\.avi": _casia_fasd}, (150, 450)),
    Layout(
        "replay-attack",
        {
            r"(?:replayattack-)?(train|devel|test)/"
            r"((?:real/|attack/(?:fixed|hand)/attack_(print|mobile|highdef)_)client(\d+)_\w+)\.mov": _replay_attack
        },
        (200, 1000),
        ignored=r"(^|/)enroll/",
    ),
    Layout(
        "msu-mfsd",
        {
            r"((?:real(?=\w+_SD_scene)|attack(?!\w+_SD_scene))_client(\d+)"
            r"_(?:android|laptop)_SD_(?:(ipad_video|iphone_video|printed_photo)_)?scene01)\.(?:mp4|mov)": _msu
        },
        (70, 210),
        lists=_msu_lists,
    ),
    Layout(
        "siw-m",
        {
            r"(Live/(Train|Test)/[^/]+)\.mov": lambda m: {"video": m[1], "split": m[2].lower()},
            r"((?:Mask|Makeup|Partial)/(\w+)/[^/]+)\.mov": lambda m: {"video": m[1], "attack_type": m[2]},
            r"((Replay|Paper)/[^/]+)\.mov": lambda m: {"video": m[1], "attack_type": m[2].replace("Paper", "Print")},
        },
        (660, 968),
    ),
    Layout(
        "siw-mv2",
        {r"(?:Live|Spoof/(\w+))/([^/]+)\.(?:mov|mp4|avi)": lambda m: {"video": m[2], "attack_type": m[1] or ""}},
        (785, 915),
        lists=_siw_mv2_lists,
    ),
    Layout("celeba-spoof", {r"Data/(train|test)/(\d+)/(live|spoof)/\d+\.(?:jpg|png)": _celeba}, lists=_celeba_lists),
    Layout(
        "casia-surf",
        {r"(Training|Val|Testing)/(?:real|fake)_part/(CLKJ_\w+)/(\w+)\.rssdk/color/\d+\.jpg": _surf},
        ignored=r"/(depth|ir)/|-(depth|ir)\.jpg$",
        lists=_surf_lists,
        expected=(29_394, 67_190),
        counted=lambda sample: sample.origin,
    ),
    Layout(
        "cefa",
        {
            r"(3D-Mask|Silicone-Mask)/([^/]+)/([^/]+)/(?:color|profile)/\d+\.jpg": _cefa_mask,
            r"(([1-3])_(\d{3})_\d_\d_([1-4]))/(?:color|profile)/\d+\.jpg": _cefa,
        },
        ignored=r"/(depth|ir)/",
        lists=_cefa_lists,
        expected=(1500, 4500),
        counted=lambda sample: None if sample.attack_type == "mask" else sample.recording,
        frame_folders=True,
    ),
    Layout("wmca", {r"((\d+)_\d\d_\d+_(\d_\d\d))\.hdf5": _wmca}, (347, 1332), ignored="CDIT", lists=_wmca_lists),
)
