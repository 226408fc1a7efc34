"""YOLO data sets, which Roboflow exports too: data.yaml, and for each image a text file with a line for each box."""

from pathlib import Path
from typing import Any

import yaml

from fas.data.layouts.download import warn_left_out
from fas.data.layouts.folders import class_folders
from fas.data.layouts.layout import Request
from fas.data.layouts.names import attack_type_in, label_in, roboflow_video, split_in
from fas.data.manifest import locate
from fas.data.samples import Sample
from fas.errors import FasError
from fas.files import read_text
from fas.labels import ATTACK, BONAFIDE, NAMES, is_whole_number, parse_label, word_split
from fas.media.folders import media_files
from fas.progress import log

CONFIG_NAMES = ("data.yaml", "data.yml", "dataset.yaml")

Class = tuple[int, str]  # a label and an attack type


def _config_in(folder: Path) -> Path | None:
    return next((folder / name for name in CONFIG_NAMES if (folder / name).is_file()), None)


def is_yolo(folder: Path) -> bool:
    return _config_in(folder) is not None and any(any(folder.glob(f"{above}labels/")) for above in ("", "*/"))


def roboflow(request: Request) -> list[Sample]:
    """Roboflow exports a detection project for YOLO, and a classification project as class folders."""
    return yolo(request) if request.path.is_file() or _config_in(request.path) else class_folders(request)


def yolo(request: Request) -> list[Sample]:
    """An image takes the class of its boxes. Its face is found by the detector, as it will be in use."""
    path = request.path.resolve()
    config_path = path if path.is_file() else _config_in(path)
    if config_path is None:
        raise FasError(f"{path} has no data.yaml. Name the folder that has it, or the file itself")
    config = _read_config(config_path)
    classes = _classes(config_path, config, request.settings.bonafide_label)
    root = (request.settings.root or config_path.parent).resolve()
    samples = []
    empty: list[str] = []
    mixed: list[str] = []
    for image, split in _images(root, config_path, config).items():
        boxes = _boxes(Path(image), classes, config_path)
        labels = {label for label, _ in boxes}
        if len(labels) == 1:
            label, kind = boxes[0]
            video = roboflow_video(image)
            video = video and f"{NAMES[label]}/{video}"
            samples.append(Sample(image, label, video=video, attack_type=kind, split=split))
        else:
            (mixed if labels else empty).append(image.removeprefix(f"{root}/"))
    warn_left_out(empty, root, "have no labelled box")
    warn_left_out(mixed, root, "have both a bona fide box and an attack's")
    return samples


def _read_config(path: Path) -> dict[str, Any]:
    try:
        config = yaml.load(read_text(path), yaml.BaseLoader)  # every value stays text
    except (yaml.YAMLError, RecursionError) as error:
        raise FasError(f"{path} is not YAML: {' '.join(str(error).split())}") from None
    if not isinstance(config, dict) or not isinstance(config.get("names"), list | dict):
        raise FasError(f"{path} has no list of class names, such as names: [fake, real]")
    return config


def _classes(path: Path, config: dict[str, Any], bonafide_label: int | None) -> dict[str, Class]:
    """By their numbers. Where the names do not tell, `bonafide_label` is the live class's name or else its number."""
    names = config["names"] if isinstance(config["names"], dict) else dict(enumerate(config["names"]))
    classes = {}
    for number, name in names.items():
        if not isinstance(name, str) or not str(number).isdecimal():
            raise FasError(f"{path}: names must be a list of words, or numbers with a word each")
        label = label_in(name)
        if label is None and bonafide_label is None:
            raise FasError(
                f"{path}: the class {name!r} is neither bonafide (real, live) nor attack (spoof, fake). "
                "Rename it, or give the live class's number with --bonafide-label"
            )
        if label is None:
            label = parse_label(name if is_whole_number(name) else str(number), bonafide_label)
        classes[str(number)] = label, attack_type_in(name) if label == ATTACK else ""
    if bonafide_label is not None and all(label != BONAFIDE for label, _ in classes.values()):
        raise FasError(f"{path}: no class is {bonafide_label}. There are {', '.join(names.values())}")
    understood = (f"{name!r} as {NAMES[classes[str(number)][0]]}" for number, name in names.items())
    log.info(f"{path}: reading the class {', '.join(understood)}")
    return classes


def _images(root: Path, path: Path, config: dict[str, Any]) -> dict[str, str]:
    """Each image's split, as the configuration gives it, or if that gives none as its folders do."""
    on_disk = list(media_files(root))
    images: dict[str, str] = {}
    for key, value in config.items():
        split = word_split(key)
        if split is None or not value:
            continue
        for entry in value if isinstance(value, list) else [value]:
            if not isinstance(entry, str):
                raise FasError(f"{path}: {key} must be a folder, a list file, or several of them")
            place = _find(root, entry, config.get("path"))
            if place is None:
                log.warning(f"{path}: {entry}, its {key} split, is not there")
                continue
            listed = _listed(place)
            if repeated := sum(images.setdefault(image, split) != split for image in listed):
                log.warning(f"{path}: {repeated:,} images of {key} are in an earlier split too, and stay in that")
    if images:
        warn_left_out(
            [name for name in on_disk if f"{root}/{name}" not in images], root, f"are in no split of {path.name}"
        )
        return images
    for name in on_disk:
        splits = [split_in(folder)[0] for folder in name.split("/")[:-1]]
        images[f"{root}/{name}"] = next(filter(None, splits), "")
    return images


def _find(root: Path, entry: str, top: object) -> Path | None:
    """Exports write ../train/images for train/images, or their maker's own absolute path. So look nearby first."""
    entry = entry.replace("\\", "/")
    parts = [part for part in entry.split("/") if part not in ("", ".", "..")]
    nearby = [root.joinpath(*parts[start:]) for start in range(max(len(parts) - 1, 1))]
    stated = [root / top / entry] if isinstance(top, str) else []
    return next((place.resolve() for place in (*nearby, *stated, root / entry) if place.exists()), None)


def _listed(place: Path) -> list[str]:
    if place.is_dir():
        return [f"{place}/{name}" for name in media_files(place)]
    return [locate(line.strip(), str(place.parent)) for line in read_text(place).splitlines() if line.strip()]


def _boxes(image: Path, classes: dict[str, Class], config_path: Path) -> list[Class]:
    """From the text file in labels/ where the image is in images/, or else from the one beside it."""
    beside = image.with_suffix(".txt")
    above, found, below = str(beside).rpartition("/images/")
    files = [Path(f"{above}/labels/{below}"), beside] if found else [beside]
    file = next(filter(Path.is_file, files), None)
    boxes = []
    for number, line in enumerate(read_text(file).splitlines() if file else [], 1):
        if line.strip():
            name = line.split()[0].removesuffix(".0")
            if name not in classes:
                raise FasError(f"{file}, line {number}: {config_path.name} has no class {name[:40]!r}")
            boxes.append(classes[name])
    return boxes
