"""The list files of other projects. Each has its own polarity."""

import json
import re
from pathlib import Path

from fas.data.layouts.layout import Request
from fas.data.manifest import is_list_row, locate, located, read_manifest
from fas.data.samples import Sample
from fas.errors import FasError
from fas.files import read_text
from fas.labels import ATTACK, BONAFIDE
from fas.tables import read_table

DOMAINS = {"casia": "casia-fasd", "msu": "msu-mfsd", "oulu": "oulu-npu", "replay": "replay-attack"}
DOMAINS |= {"celeb": "celeba-spoof", "surf": "casia-surf"}

_FLIP_LIST = re.compile(r"([a-z]+)_(real|fake)_(?:train|test|shot)\.txt")
# For each set, where a listed path names its clip (all before the frame's number), and its subject.
_FLIP_CLIP = r"(.*)_frame\d+\.\w+"
_FLIP_CLIPS = {"wmca": r"(.*_\d_\d\d)_\d+\.\w+", "cefa": r"(.*/\d(?:_\d+){4})_\d+\.\w+", "surf": r"(.*\.rssdk).*"}
_FLIP_SUBJECTS = {
    "casia": r"/(train|test)/\w+/(\d+)_[^/]*$",
    "msu": r"client0*(\d+)_",
    "oulu": r"/\d_\d_(\d\d)_\d_",
    "replay": r"client(\d+)_",
    "wmca": r"\d\d\.\d\d\.\d\d_(\d+)_",
    "cefa": r"/(\d)_(\d{3})_",
    "surf": r"(CLKJ_[A-Z]+\d+)",
}


def manifest(request: Request) -> list[Sample]:
    return read_manifest(request.path, request.settings.root, request.settings.bonafide_label, explain=True)


def _numbered_type(text: str) -> str:
    if not re.fullmatch(r"[0-3](\.0*)?", text):
        raise ValueError(f"the label {text!r} is none of 0 (bona fide), 1 (print), 2 (replay) and 3 (mask)")
    return ("", "print", "replay", "mask")[int(text[0])]


def s_adapter_csv(request: Request) -> list[Sample]:
    """`path,label`, as a rule with no header. A frame's folder is its video."""
    table = read_table(request.path, ("path", "label"), is_row=is_list_row)
    table.explain(("path", "label"))
    kinds = table.translate("label", _numbered_type)
    samples = []
    for path, kind in zip(located(table, request.settings.root), kinds, strict=True):
        boxes = f"{path.rpartition('.')[0]}_bbox_mtccnn.txt"
        box = boxes if Path(boxes).exists() else ""
        video = path.rpartition("/")[0]
        samples.append(Sample(path, ATTACK if kind else BONAFIDE, video=video, attack_type=kind, box=box))
    return samples


def flip_txt(request: Request) -> list[Sample]:
    """One list, or a folder of them, named SET_real_train.txt and so on. The label is in the name.

    Their "train" is a whole data set as a source and holds the "test" list's videos, so no split is kept,
    and a path counts once.
    """
    lists = [request.path]
    if request.path.is_dir():
        lists = [path for path in sorted(request.path.glob("*.txt")) if _FLIP_LIST.fullmatch(path.name)]
    samples = {sample.path: sample for path in lists for sample in _flip_list(path, request.settings.root)}
    return list(samples.values())


def _flip_list(path: Path, root: Path | None) -> list[Sample]:
    """Where a list names frame0, frame1 is taken too if it exists."""
    named = _FLIP_LIST.fullmatch(path.name)
    if not named:
        raise FasError(f"{path} is not named like casia_real_train.txt, which is where its label comes from")
    name, word = named.groups()
    domain = DOMAINS.get(name, name)
    label = BONAFIDE if word == "real" else ATTACK
    samples = []
    for line in filter(None, map(str.strip, read_text(path).replace("\\", "/").splitlines())):
        clip = re.fullmatch(_FLIP_CLIP, line) or re.fullmatch(_FLIP_CLIPS.get(name, "(?!)"), line)
        person = re.search(_FLIP_SUBJECTS.get(name, "(?!)"), f"/{line}")
        video = clip[1] if clip else ""
        subject = f"{domain}/{'-'.join(person.groups())}" if person else ""
        first = locate(line, str(root or path.parent))
        second = first.replace("_frame0.", "_frame1.")
        frames = [first, second] if second != first and Path(second).exists() else [first]
        samples += [Sample(frame, label, domain, video, subject, box="whole") for frame in frames]
    return samples


def ssdg_json(request: Request) -> list[Sample]:
    """An array of `photo_path` and `photo_label`, where 1 is bona fide. A frame's folder is its video."""
    source = request.path
    name = source.resolve().parent.name
    try:
        rows = json.loads(read_text(source))
    except (json.JSONDecodeError, RecursionError) as error:
        raise FasError(f"{source} is not JSON: {error}") from error
    samples = []
    for number, row in enumerate(rows if isinstance(rows, list) else [rows], 1):
        match row:
            case {"photo_path": str(text), "photo_label": 0 | 1 | "0" | "1" as live}:
                path = locate(text, str(request.settings.root or source.parent))
                label = BONAFIDE if int(live) else ATTACK
                samples.append(Sample(path, label, DOMAINS.get(name, name), path.rpartition("/")[0], box="whole"))
            case _:
                raise FasError(f"{source}, entry {number}: no photo_path with a photo_label of 0 or 1 in {row!r:.200}")
    return samples
