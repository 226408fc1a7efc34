"""What a table's columns mean, whatever their makers called them."""

import re
from collections.abc import Mapping, Sequence

from fas.labels import word_split

# Letter case and separators make no difference: SubjectID is subject_id.
SYNONYMS = {
    "path": "file filename filepath fname image image_path image_name image_file img img_path img_name "
    "frame_path photo_path video_path video_file",
    "label": "labels class class_name class_label true_label ground_truth gt y_true",
    "score": "scores y_score prob probability attack_score attack_probability spoof_score spoof_prob spoof_probability",
    "domain": "domain_id domain_name dataset dataset_name database camera camera_id",
    "video": "video_id video_name video_key clip clip_id clip_name recording recording_id",
    "subject": "subject_id subject_name person person_id person_name identity identity_id client client_id "
    "claimed_id user user_id participant participant_id",
    "attack_type": "attack_kind attack_category spoof_type pai_type pai_species species",
    "instrument": "pai",
    "split": "",  # known by its cells
}
# These are the split if any cell is a split's name. Any other column is if all its cells are.
_OFTEN_THE_SPLIT = ("set", "subset", "partition", "part", "group", "fold", "phase", "stage", "mode", "usage")


def plain_name(header: str) -> str:
    return re.sub(r"[\s-]+", "_", header.strip().lstrip("#\ufeff ").lower())


def _letters(name: str) -> str:
    return re.sub(r"[_.]", "", name)


_MEANINGS = {_letters(name): meaning for meaning, names in SYNONYMS.items() for name in (meaning, *names.split())}


def meaning_of(name: str) -> str:
    return _MEANINGS.get(_letters(name), name)


def _holds_splits(name: str, cells: Sequence[str]) -> bool:
    if name in _OFTEN_THE_SPLIT or "split" in name:
        return any(map(word_split, set(cells)))
    return word_split(cells[0]) is not None and all(map(word_split, set(cells)))


def meanings(columns: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """The name that each column goes by. A column with one of our own names leaves its synonyms unused.

    Raises ValueError where two columns could be the same one of ours.
    """
    taken: dict[str, str] = {}
    for name, cells in columns.items():
        if name in SYNONYMS:
            continue
        meaning = "split" if _holds_splits(name, cells) else meaning_of(name)
        if meaning in columns:
            continue
        if meaning in taken:
            raise ValueError(
                f"the columns {taken[meaning]!r} and {name!r} could each be the {meaning}. Name the right one {meaning}"
            )
        taken[meaning] = name
    return {name: name for name in columns} | {name: meaning for meaning, name in taken.items()}
