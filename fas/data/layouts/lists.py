"""The list files of other projects, and folders named for the classes. Each has its own polarity."""

import json
import re
from pathlib import Path

from fas.data.manifest import SPLITS, locate, located
from fas.data.samples import Sample, listing
from fas.errors import FasError
from fas.files import read_text
from fas.labels import ATTACK, ATTACK_TYPES, BONAFIDE, word_label
from fas.media.folders import media_files
from fas.media.stills import is_media, is_video
from fas.progress import log
from fas.tables import read_table

DOMAINS = {"casia": "casia-fasd", "msu": "msu-mfsd", "oulu": "oulu-npu", "replay": "replay-attack"}
DOMAINS |= {"celeb": "celeba-spoof", "surf": "casia-surf"}


def class_folders(source: Path, root: Path | None) -> list[Sample]:
    """[domain/][split/]CLASS/[recording/]file, where CLASS is a word such as live or spoof.

    Class words further down, as in spoof/print, give the attack type.
    """
    source, samples, unlabelled = source.resolve(), [], []
    for name in media_files(source):
        folders = name.split("/")[:-1]
        places = [i for i, folder in enumerate(folders) if word_label(folder) is not None]
        labels = {word_label(folders[i]) for i in places}
        if len(labels) != 1:
            unlabelled.append(name)
            continue
        above, below = folders[: places[0]], folders[places[-1] + 1 :]
        split = next((SPLITS[folder.lower()] for folder in folders if folder.lower() in SPLITS), "")
        domain = "/".join(folder for folder in above if folder.lower() not in SPLITS)
        kind = next((folders[i].lower() for i in places if folders[i].lower() in ATTACK_TYPES), "")
        in_recording = any(folder.lower() not in SPLITS for folder in below)
        video = name if is_video(name) else "/".join(folders) if in_recording else ""
        samples.append(Sample(f"{source}/{name}", labels.pop() or 0, domain, video, attack_type=kind, split=split))
    if unlabelled:
        raise FasError(
            f"{len(unlabelled):,} files under {source} are not in a folder named for one class, such as bonafide or "
            f"attack. For an official download, pass --layout:{listing(unlabelled, 5)}"
        )
    if not samples:
        raise FasError(f"{source} holds no images or videos")
    if grouped := sorted({sample.video for sample in samples if sample.video and not is_video(sample.path)}):
        log.info(f"The images in each of {len(grouped):,} folders, such as {grouped[0]}, count as frames of one video")
    return samples


def _numbered_type(text: str) -> str:
    if not re.fullmatch(r"[0-3](\.0*)?", text):
        raise ValueError(f"the label {text!r} is none of 0 (bona fide), 1 (print), 2 (replay) and 3 (mask)")
    return ("", "print", "replay", "mask")[int(text[0])]


def s_adapter_csv(source: Path, root: Path | None) -> list[Sample]:
    """`path,label`, as a rule with no header. A frame's folder is its video."""
    table = read_table(source, ("path", "label"), is_row=lambda cells: is_media(cells[0]) or cells[1].isdigit())
    samples, kinds = [], table.translate("label", _numbered_type)
    for path, kind in zip(located(table, root), kinds, strict=True):
        boxes = f"{path.rpartition('.')[0]}_bbox_mtccnn.txt"
        box, video = boxes if Path(boxes).exists() else "", path.rpartition("/")[0]
        samples.append(Sample(path, ATTACK if kind else BONAFIDE, video=video, attack_type=kind, box=box))
    return samples


def flip_txt(source: Path, root: Path | None) -> list[Sample]:
    """One list, or a folder of them, named SET_real_train.txt and so on. The label is in the name.

    The lists name frame0 only; frame1 is taken too where it exists. Their "train" is a whole data set
    as a source and holds the "test" list's videos, so no split is kept, and a path counts once.
    """
    samples: dict[str, Sample] = {}
    pattern = r"([a-z]+)_(real|fake)_(?:train|test|shot)\.txt"
    for path in (
        [path for path in sorted(source.glob("*.txt")) if re.fullmatch(pattern, path.name)]
        if source.is_dir()
        else [source]
    ):
        if not (match := re.fullmatch(pattern, path.name)):
            raise FasError(f"{path} is not named like casia_real_train.txt, which is where its label comes from")
        for line in filter(None, map(str.strip, read_text(path).splitlines())):
            first = locate(line, str(root or path.parent))
            second = first.replace("_frame0.", "_frame1.")
            video = line.partition("_frame0.")[0] if second != first else ""
            for frame in [first, second] if Path(second).exists() else [first]:
                samples[frame] = Sample(
                    frame, word_label(match[2]) or 0, DOMAINS.get(match[1], match[1]), video, box="whole"
                )
    return list(samples.values())


def ssdg_json(source: Path, root: Path | None) -> list[Sample]:
    """An array of `photo_path` and `photo_label`, where 1 is bona fide. A frame's folder is its video."""
    name, samples = source.resolve().parent.name, []
    try:
        rows = json.loads(read_text(source))
    except json.JSONDecodeError as error:
        raise FasError(f"{source} is not JSON: {error}") from error
    for number, row in enumerate(rows if isinstance(rows, list) else [rows], 1):
        match row:
            case {"photo_path": str(text), "photo_label": 0 | 1 | "0" | "1" as live}:
                path, label = locate(text, str(root or source.parent)), BONAFIDE if int(live) else ATTACK
                samples.append(Sample(path, label, DOMAINS.get(name, name), path.rpartition("/")[0], box="whole"))
            case _:
                raise FasError(f"{source}, entry {number}: no photo_path with a photo_label of 0 or 1 in {row!r:.200}")
    return samples


LISTS = {"folders": class_folders, "s-adapter-csv": s_adapter_csv, "flip-txt": flip_txt, "ssdg-json": ssdg_json}
