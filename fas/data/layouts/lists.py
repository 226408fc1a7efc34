"""The list files of other projects, and folders named for the classes. Each has its own polarity."""

import csv
import json
import re
from pathlib import Path

from fas.data.folders import media_files
from fas.data.images import is_video
from fas.data.manifest import SPLITS, Sample, listing, locate
from fas.errors import FasError
from fas.files import read_text
from fas.labels import ATTACK, ATTACK_TYPES, BONAFIDE, word_label
from fas.progress import log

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


def s_adapter_csv(source: Path, root: Path | None) -> list[Sample]:
    """`path,label` with no header: 0 is bona fide, and 1 to 3 are print, replay and mask."""
    kinds, samples = {"0": "", "1": "print", "2": "replay", "3": "mask"}, []
    for number, row in enumerate(csv.reader(read_text(source).splitlines()), 1):
        if not "".join(row).strip():
            continue
        if len(row) != 2 or (kind := kinds.get(row[1].strip())) is None:
            raise FasError(f"{source}, line {number}: expected a path and a label from 0 to 3, not {','.join(row)!r}")
        path = Path(locate(row[0].strip(), str(root or source.parent)))
        boxes = path.with_name(f"{path.stem}_bbox_mtccnn.txt")
        box = str(boxes) if boxes.exists() else ""
        samples.append(
            Sample(str(path), ATTACK if kind else BONAFIDE, video=str(path.parent), attack_type=kind, box=box)
        )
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
    name = source.resolve().parent.name
    try:
        rows = [
            (row["photo_path"], {1: BONAFIDE, 0: ATTACK}[row["photo_label"]]) for row in json.loads(read_text(source))
        ]
        paths = [locate(path, str(root or source.parent)) for path, _ in rows]
    except (json.JSONDecodeError, KeyError, TypeError, AttributeError) as error:
        raise FasError(f"{source} is not an array of photo_path and photo_label (0 or 1): {error!r}") from error
    return [
        Sample(path, label, DOMAINS.get(name, name), str(Path(path).parent), box="whole")
        for path, (_, label) in zip(paths, rows, strict=True)
    ]


LISTS = {
    "folders": class_folders,
    "s-adapter-csv": s_adapter_csv,
    "flip-txt": flip_txt,
    "ssdg-json": ssdg_json,
}
