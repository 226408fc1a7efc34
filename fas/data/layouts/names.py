"""What the name of a folder, a class or a file says about the pictures behind it."""

import re

from fas.labels import ATTACK, ATTACK_TYPES, SPLITS, WORDS, word_label, word_split

# Words that say nothing of what is inside.
_FILLERS = {"data", "dataset", "set", "split", "part", "release", "files", "samples", "face", "faces"}
_FILLERS |= {"images", "imgs", "pictures", "videos", "clips", "frames"}
_TYPE_WORDS = {*ATTACK_TYPES, "prints", "printed", "printout", "printouts", "replays", "masks", "photo", "paper"}
_TYPE_WORDS |= {"screen", "display", "monitor", "phone", "tablet", "cut", "cutout", "warped", "silicone", "makeup"}
_TYPE_QUALIFIERS = {"video", "2", "3", "d"}  # as in video_replay and 3d-mask


def _words(name: str) -> list[str]:
    """TrainSet2, train_set_2 and "Train set 2" have the same."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"bona[\W_]+fide", "bonafide", spaced))


def says_nothing(name: str) -> bool:
    words = _words(name)
    return bool(words) and _FILLERS.issuperset(words)


def label_in(name: str) -> int | None:
    """The class that a name such as "Live", "fake_faces" or "training_real" stands for."""
    if (label := word_label(name)) is not None:
        return label
    words = [word for word in _words(name) if word not in _FILLERS and word not in SPLITS]
    labels = {WORDS.get(word) for word in words}
    return labels.pop() if len(labels) == 1 else None


def attack_type_in(name: str) -> str:
    """The attack type that a name such as "print", "Replay attacks" or "3d_mask" stands for."""
    words = [word for word in _words(name) if word in _TYPE_WORDS or WORDS.get(word) != ATTACK]
    words = [word for word in words if word not in _FILLERS and word not in SPLITS]
    numbered = bool(words) and words[-1].isdigit()  # print_2 is a recording
    if numbered or _TYPE_WORDS.isdisjoint(words) or not (_TYPE_WORDS | _TYPE_QUALIFIERS).issuperset(words):
        return ""
    return words[0] if len(words) == 1 else name


def split_in(name: str) -> tuple[str, str]:
    """The split that a name mentions, and what else it says: ("test", "cam1") for cam1_test."""
    if split := word_split(name):
        return split, ""
    words = _words(name)
    mentioned = [word for word in words if word in SPLITS]
    if len(mentioned) != 1:
        return "", name
    if all(word in _FILLERS or word in WORDS for word in words if word not in SPLITS):
        return SPLITS[mentioned[0]], ""
    pieces = re.split(rf"(?i)[\W_]*{mentioned[0]}[\W_]*", name)
    return SPLITS[mentioned[0]], "_".join(filter(None, pieces))


def names_a_person(name: str) -> bool:
    return re.fullmatch(r"(?i)(subject|subj|person|client|user|participant|identity|id)[\W_]*\d+", name) is not None


def roboflow_video(file: str) -> str:
    """The video that Roboflow cut a frame from: it names them CLIP_mp4-12_jpg.rf.HASH.jpg."""
    match = re.fullmatch(r"(?i)(.+_(?:mp4|mov|avi|mkv|webm))-\d+_\w+\.rf\.\w+\.\w+", file.rpartition("/")[2])
    return match[1] if match else ""
