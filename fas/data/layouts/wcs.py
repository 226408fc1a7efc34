"""The three data sets of the WCS protocol: WMCA, CeFA and CASIA-SURF. All are ready crops."""

import re
from dataclasses import replace
from pathlib import Path

from fas.data.layouts.download import Download, Fields, Match, find_lists, make_sample
from fas.data.samples import Sample
from fas.files import read_text
from fas.labels import SPLITS, parse_split, word_split
from fas.tables import read_table

_CEFA_KINDS = {"1": ("", ""), "2": ("print", "cloth"), "3": ("print", "photo"), "4": ("replay", "screen")}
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


def _challenge_rows(path: Path, attack_type: str) -> list[tuple[str, str]]:
    """The first cell and the attack type of each line of a challenge's list. These call bona fide 1."""
    rows = []
    for line in filter(str.strip, read_text(path).splitlines()):
        first, *_, label = line.split()
        if label not in ("0", "1"):
            raise ValueError(f"{path.name} has the label {label!r}, not 0 or 1")
        rows.append((first, "" if label == "1" else attack_type))
    return rows


def _surf(match: Match) -> Fields:
    split, subject, clip = match.groups()
    fields = {"split": SPLITS[split.lower()], "subject": subject, "video": f"{subject}/{clip}", "box": "trim"}
    return fields if clip == "real" else fields | {"attack_type": "print", "instrument": clip}


def _surf_lists(root: Path, samples: list[Sample]) -> list[Sample]:
    """The challenge release's Val and Testing are anonymous."""
    known = {sample.path for sample in samples}
    for path in find_lists(root, "val_private_list.txt", "test_private_list.txt"):
        split = SPLITS[path.name.partition("_")[0]]
        for colour, kind in _challenge_rows(path, "print"):
            file = str(path.parent / colour)
            if file not in known:
                samples.append(make_sample(file, "casia-surf", {"split": split, "attack_type": kind, "box": "trim"}))
    return samples


def _cefa(match: Match) -> Fields:
    """A subject is an ethnicity and a number."""
    video, ethnicity, number, code = match.groups()
    kind, instrument = _CEFA_KINDS[code]
    return {
        "video": video,
        "subject": f"{ethnicity}-{number}",
        "split": "train" if int(number) < 200 else "dev" if int(number) < 300 else "test",
        "attack_type": kind,
        "instrument": instrument,
        "box": "trim",
    }


def _cefa_mask(match: Match) -> Fields:
    """The last field of a mask clip is its lighting, so a final 1 is still an attack."""
    mask, number, clip = match.groups()
    return {
        "video": f"{mask}/{clip}",
        "subject": f"{mask}-{number}",
        "attack_type": "mask",
        "instrument": mask.lower(),
        "box": "trim",
    }


def _cefa_lists(root: Path, samples: list[Sample]) -> list[Sample]:
    """The challenge release's dev folders are anonymous."""
    known = {sample.path for sample in samples}
    for path in find_lists(root, "4@?_dev_ref.txt"):
        for folder, kind in _challenge_rows(path, "unknown"):
            fields = {"split": "dev", "video": folder, "attack_type": kind, "box": "trim"}
            frames = sorted((path.parent / folder / "profile").glob("*.jpg")) or [path.parent / folder]
            samples += [make_sample(str(frame), "cefa", fields) for frame in frames if str(frame) not in known]
            known |= set(map(str, frames))
    return samples


def _wmca(match: Match) -> Fields:
    video, subject, code = match.groups()
    kind = next(name for name, codes in WMCA_CATEGORIES.items() if re.fullmatch(codes, code))
    return {"video": video, "subject": subject, "attack_type": kind, "instrument": code if kind else "", "box": "trim"}


def _wmca_lists(root: Path, samples: list[Sample]) -> list[Sample]:
    """The grandtest protocol, if it is there, with or without a header."""
    splits: dict[str, str] = {}
    for path in find_lists(root, "*[Gg]rand[Tt]est*.csv", "*[Gg]rand[Tt]est*.txt"):
        headless = ("path", "label", "attack_type", "split")
        table = read_table(path, ["path"], headless, is_row=lambda cells: word_split(cells[-1]) is not None)
        if "split" not in table.columns:
            raise ValueError(f"{path.name} has no column of train, dev and eval. It has {', '.join(table.columns)}")
        videos = [re.split(r"[/\\]", name)[-1].removesuffix(".hdf5") for name in table.column("path")]
        splits.update(zip(videos, table.translate("split", parse_split), strict=True))
    return [replace(sample, split=splits.get(sample.video, "")) for sample in samples]


CASIA_SURF = Download(
    {r"(Training|Val|Testing)/(?:real|fake)_part/(CLKJ_\w+)/(\w+)\.rssdk/color/\d+\.jpg": _surf},
    ignored=r"/(depth|ir)/|-(depth|ir)\.jpg$",
    lists=_surf_lists,
)
CEFA = Download(
    {
        r"(3D-Mask|Silicone-Mask)/([^/]+)/([^/]+)/(?:color|profile)/\d+\.jpg": _cefa_mask,
        r"(([1-3])_(\d{3})_\d_\d_([1-4]))/(?:color|profile)/\d+\.jpg": _cefa,
    },
    ignored=r"/(depth|ir)/",
    lists=_cefa_lists,
    frame_folders=True,
)
WMCA = Download({r"((\d+)_\d\d_\d+_(\d_\d\d))\.hdf5": _wmca}, ignored="CDIT", lists=_wmca_lists)
