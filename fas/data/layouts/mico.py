"""The four data sets of the MICO protocol: MSU-MFSD, Idiap Replay-Attack, CASIA-FASD and OULU-NPU."""

import re
from dataclasses import replace
from pathlib import Path

from fas.data.layouts.download import Download, Fields, Match, find_lists
from fas.data.samples import Sample
from fas.errors import FasError
from fas.files import read_text
from fas.labels import SPLITS

# Each is an attack type and an instrument.
_OULU_KINDS = {
    "1": ("", ""),
    "2": ("print", "print1"),
    "3": ("print", "print2"),
    "4": ("replay", "replay1"),
    "5": ("replay", "replay2"),
}
_CASIA_KINDS = [("", ""), ("print", "warped-photo"), ("print", "cut-photo"), ("replay", "video")]


def _oulu(match: Match) -> Fields:
    split, video, subject, code = match.groups()
    kind, instrument = _OULU_KINDS[code]
    return {"split": split.lower(), "video": video, "subject": subject, "attack_type": kind, "instrument": instrument}


def _casia_fasd(match: Match) -> Fields:
    """Subject numbers restart in the test folder. HR_2 is an attack, though 2 is bona fide."""
    split, number, name = match.groups()
    kind, instrument = _CASIA_KINDS[int(name[3:]) - 1 if name.startswith("HR_") else (int(name) - 1) // 2]
    subject = f"{split}-{int(number)}"
    video = f"{subject}/{name}"
    return {"split": split, "subject": subject, "video": video, "attack_type": kind, "instrument": instrument}


def _replay_attack(match: Match) -> Fields:
    """fixed/ and hand/ hold the same names. Only attack_print is paper, whatever else says "photo"."""
    split, video, device, subject = match.groups(default="")
    kind = {"": "", "print": "print"}.get(device, "replay")
    return {"split": SPLITS[split], "video": video, "subject": subject, "attack_type": kind, "instrument": device}


def _msu(match: Match) -> Fields:
    video, subject, device = match.groups(default="")
    kind = {"": "", "printed_photo": "print"}.get(device, "replay")
    return {"video": video, "subject": str(int(subject)), "attack_type": kind, "instrument": device}


def _msu_lists(root: Path, samples: list[Sample]) -> list[Sample]:
    """The lists have two-digit subjects, and the file names three."""
    splits: dict[str, str] = {}
    for split in ("train", "test"):
        lists = find_lists(root, f"{split}_sub_list.txt")
        if not lists:
            raise FasError(f"{root} lacks {split}_sub_list.txt, which gives MSU-MFSD's split")
        splits |= {f"msu-mfsd/{int(number)}": split for number in re.findall(r"\d+", read_text(lists[0]))}
    return [replace(sample, split=splits.get(sample.subject, "")) for sample in samples]


OULU_NPU = Download({r"(Train|Dev|Test)_files/([1-6]_[1-3]_(\d\d)_([1-5]))\.avi": _oulu})
CASIA_FASD = Download({r"(train|test)_release/(\d+)/([1-8]|HR_[1-4])\.avi": _casia_fasd})
REPLAY_ATTACK = Download(
    {
        r"(?:replayattack-)?(train|devel|test)/"
        r"((?:real/|attack/(?:fixed|hand)/attack_(print|mobile|highdef)_)client(\d+)_\w+)\.mov": _replay_attack
    },
    ignored=r"(^|/)enroll/",
)
MSU_MFSD = Download(
    {
        r"((?:real(?=\w+_SD_scene)|attack(?!\w+_SD_scene))_client(\d+)"
        r"_(?:android|laptop)_SD_(?:(ipad_video|iphone_video|printed_photo)_)?scene01)\.(?:mp4|mov)": _msu
    },
    lists=_msu_lists,
)
