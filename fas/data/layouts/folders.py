"""Folders named for the classes: [domain/][split/]CLASS/[attack type/][recording/]file, and their like."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fas.data.layouts.layout import Request
from fas.data.layouts.names import attack_type_in, label_in, names_a_person, roboflow_video, says_nothing, split_in
from fas.data.samples import Sample, listing
from fas.errors import FasError, require_choice
from fas.labels import ATTACK, BONAFIDE, NAMES, name_key, parse_label, parse_split, word_label
from fas.media.folders import media_files
from fas.media.opening import is_clip
from fas.progress import log

UNUSED = "unused"
ROLES = ("domain", "split", "label", "subject", "attack_type", "instrument", "video", UNUSED)

Folder = tuple[str, ...]  # the names on the way down from the source


@dataclass
class _Reading:
    """What one folder's path says about the files in it."""

    label: int = BONAFIDE
    roles: list[str] = field(default_factory=list)  # one for each level
    values: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def value(self, role: str) -> str:
        return "/".join(dict.fromkeys(self.values[role]))


def class_folders(request: Request) -> list[Sample]:
    source = request.path.resolve()
    files: dict[Folder, list[str]] = defaultdict(list)
    for name in media_files(source):
        files[tuple(name.split("/")[:-1])].append(name)
    if not files:
        raise FasError(f"{source} holds no images or videos")
    clips = {name for names in files.values() for name in names if is_clip(source / name)}
    if request.settings.levels:
        readings = _as_stated(source, files, request.settings.levels, request.settings.bonafide_label)
    else:
        readings = _Tree(source, files, clips).readings()
    samples = []
    for folder, names in files.items():
        reading = readings[folder]
        if len(set(reading.values["split"])) > 1:
            raise _ambiguous(source, folder, "it names two splits")
        roles = ("domain", "split", "subject", "attack_type", "instrument")
        fields: dict[str, Any] = {role: reading.value(role) for role in roles}
        for name in names:
            samples.append(Sample(f"{source}/{name}", reading.label, video=_video(name, reading, clips), **fields))
    _explain(source, files, readings)
    return samples


def _video(name: str, reading: _Reading, clips: set[str]) -> str:
    if name in clips:
        return name
    if "video" in reading.roles:
        return name.rpartition("/")[0]
    video = roboflow_video(name)
    return video and f"{NAMES[reading.label]}/{video}"


def _explain(source: Path, files: dict[Folder, list[str]], readings: dict[Folder, _Reading]) -> None:
    counts: Counter[str] = Counter()
    examples: dict[str, str] = {}
    for folder, reading in readings.items():
        levels = "/".join(reading.roles)
        counts[levels] += len(files[folder])
        examples.setdefault(levels, "/".join(folder))
    lines = [f"{levels} for {count:,} files, as in {examples[levels]}" for levels, count in counts.most_common()]
    if any("video" in reading.roles for reading in readings.values()):
        lines.append("The images in a video folder count as frames of one video")
    log.info(f"The folders under {source} are read as follows. --levels says otherwise.{listing(lines, 8)}")


def _ambiguous(source: Path, folder: Folder, doubt: str) -> FasError:
    return FasError(
        f"cannot tell what {source.joinpath(*folder)} stands for: {doubt}. Name each folder level with --levels, "
        f"such as --levels label/subject/video, out of {', '.join(ROLES)}; or write a manifest"
    )


def _as_stated(
    source: Path, files: dict[Folder, list[str]], levels: str, bonafide_label: int | None
) -> dict[Folder, _Reading]:
    """A folder may stop short of the last levels. Deeper ones are unused."""
    roles = levels.strip("/").lower().split("/")
    for role in roles:
        require_choice("part of --levels", role, ROLES)
    if roles.count("label") != 1:
        raise FasError(f"--levels needs one level named label, as in subject/label, and {levels!r} has not")
    readings = {}
    for folder in files:
        reading = readings[folder] = _Reading(roles=(roles + [UNUSED] * len(folder))[: len(folder)])
        try:
            if "label" not in reading.roles:
                raise ValueError("it holds files, and lies above the label")
            for role, name in zip(reading.roles, folder, strict=True):
                if role == "label":
                    label = label_in(name)
                    reading.label = parse_label(name, bonafide_label) if label is None else label
                    if "attack_type" not in roles and attack_type_in(name):
                        reading.values["attack_type"].append(attack_type_in(name))
                elif role == "split":
                    reading.values[role].append(split_in(name)[0] or parse_split(name))
                else:
                    reading.values[role].append(name)
        except ValueError as error:
            raise FasError(f"{source.joinpath(*folder)} does not fit --levels {levels}: {error}") from None
        if reading.label == BONAFIDE:
            reading.values["attack_type"].clear()
            reading.values["instrument"].clear()
    return readings


class _Tree:
    """Tells each level's meaning from its name, and from the names beside it."""

    def __init__(self, source: Path, files: dict[Folder, list[str]], clips: set[str]) -> None:
        self.source = source
        self.files = files
        self.clips = clips
        self.classes = {folder: _class_level(folder) for folder in files}
        if unlabelled := [name for folder in files if self.classes[folder] is None for name in files[folder]]:
            raise FasError(
                f"{len(unlabelled):,} files under {source} are not in a folder named for one class, such as bonafide "
                f"or attack. For an official download, pass --layout. For numbered classes, pass --levels and "
                f"--bonafide-label:{listing(unlabelled, 5)}"
            )
        self.children: dict[Folder, set[str]] = defaultdict(set)
        self.splits_inside: dict[Folder, set[str]] = defaultdict(set)
        self.below_class: dict[int, set[str]] = {BONAFIDE: set(), ATTACK: set()}
        for folder in files:
            place, label = self._class(folder)
            self.below_class[label].update(map(name_key, folder[place + 1 :]))
            for depth, name in enumerate(folder):
                self.children[folder[:depth]].add(name)
                if split := split_in(name)[0]:
                    self.splits_inside[folder[:depth]].add(split)

    def _class(self, folder: Folder) -> tuple[int, int]:
        found = self.classes[folder]
        assert found is not None
        return found

    def readings(self) -> dict[Folder, _Reading]:
        readings = {folder: self._read(folder) for folder in self.files}
        videos = {folder[-1] for folder, reading in readings.items() if reading.roles[-1] == "video"}
        if shared := sorted(name for name in videos if self._in_both_classes(name)):
            log.warning(
                f"Folders such as {shared[0]!r} lie under both classes, and each is taken for one video. "
                "If they are people or cameras, say so with --levels, such as --levels label/subject"
            )
        return readings

    def _in_both_classes(self, name: str) -> bool:
        return all(name_key(name) in names for names in self.below_class.values())

    def _read(self, folder: Folder) -> _Reading:
        place, label = self._class(folder)
        reading = _Reading(label)
        for depth, name in enumerate(folder):
            if depth < place:
                meanings = self._above(folder[: depth + 1])
            elif depth == place:
                meanings = {"label": name, "split": split_in(name)[0], "attack_type": attack_type_in(name)}
            else:
                meanings = self._below(folder, depth, reading)
            meanings = {role: value for role, value in meanings.items() if value}
            reading.roles.append("+".join(meanings) or UNUSED)
            for role, value in meanings.items():
                reading.values[role].append(value)
        return reading

    def _above(self, folder: Folder) -> dict[str, str]:
        name = folder[-1]
        split, rest = split_in(name)
        if split and (not rest or len(self.splits_inside[folder[:-1]]) > 1):
            return {"domain": rest, "split": split}
        if split and len(self.children[folder[:-1]]) > 1:
            raise _ambiguous(self.source, folder, f"it may be the {split} split, or a domain")
        return {"subject" if names_a_person(name) else "domain": name}

    def _below(self, folder: Folder, depth: int, above: _Reading) -> dict[str, str]:
        name = folder[depth]
        is_attack = above.label == ATTACK
        in_both = self._in_both_classes(name)
        split, rest = split_in(name)
        if split and not rest:
            return {"split": split}
        if is_attack and not in_both and attack_type_in(name):
            return {"instrument" if above.values["attack_type"] else "attack_type": attack_type_in(name)}
        if label_in(name) is not None or says_nothing(name):
            return {}
        if names_a_person(name):
            return {"subject": name}
        inner = [below for below in folder[depth + 1 :] if not says_nothing(below)]
        if not inner and not self.clips.issuperset(self.files[folder]):
            return {"video": name}
        if in_both and not above.values["subject"]:
            raise _ambiguous(
                self.source, folder[: depth + 1], "both classes have it, so it may be a person or a camera"
            )
        return {}


def _class_level(folder: Folder) -> tuple[int, int] | None:
    """The first level that names the class, and that class. A bare class word outranks a name that holds one."""
    for label_of in (word_label, label_in):
        found = [(place, label) for place, label in enumerate(map(label_of, folder)) if label is not None]
        if found:
            return found[0] if len({label for _, label in found}) == 1 else None
    return None
