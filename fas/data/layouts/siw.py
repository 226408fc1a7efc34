"""SiW-M, and its second version."""

from dataclasses import replace
from pathlib import Path

from fas.data.layouts.download import Download, Fields, Match, find_lists, make_sample
from fas.data.samples import Sample
from fas.files import read_text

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
        folder = f"Spoof/{kind}" if kind else "Live"
        found.append(make_sample(f"{root}/{folder}/{name}.mov", "siw-mv2", fields))
    return found


def _live(match: Match) -> Fields:
    video, split = match.groups()
    return {"video": video, "split": split.lower()}


def _attack(match: Match) -> Fields:
    video, folder = match.groups()
    return {"video": video, "attack_type": "Print" if folder == "Paper" else folder}


def _second_version(match: Match) -> Fields:
    folder, video = match.groups(default="")
    return {"video": video, "attack_type": folder}


SIW_M = Download(
    {
        r"(Live/(Train|Test)/[^/]+)\.mov": _live,
        r"((?:Mask|Makeup|Partial)/(\w+)/[^/]+)\.mov": _attack,
        r"((Replay|Paper)/[^/]+)\.mov": _attack,
    }
)
SIW_MV2 = Download({r"(?:Live|Spoof/(\w+))/([^/]+)\.(?:mov|mp4|avi)": _second_version}, lists=_siw_mv2_lists)
