"""The words for classes and splits.

Label 0 is bona fide and 1 is attack. A score is the probability of attack. Polarity is never guessed.
"""

import re
import unicodedata
from collections.abc import Sequence

BONAFIDE, ATTACK = 0, 1
NAMES = ("bonafide", "attack")

_BONAFIDE_WORDS = ("bonafide", "real", "live", "genuine", "authentic")
ATTACK_TYPES = ("print", "replay", "mask")
_ATTACK_WORDS = ("attack", "attacks", "spoof", "spoofs", "spoofed", "spoofing", "fake", "fakes", *ATTACK_TYPES)
WORDS = dict.fromkeys(_BONAFIDE_WORDS, BONAFIDE) | dict.fromkeys(_ATTACK_WORDS, ATTACK)

SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("dev", "devel", "development", "val", "valid", "validation"), "dev"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}


def word_label(text: str) -> int | None:
    return WORDS.get(re.sub(r"[\s_-]", "", text.lower()))


def is_whole_number(text: str) -> bool:
    return re.fullmatch(r"[+-]?\d{1,18}([.,]0*)?", text) is not None


def parse_label(text: str, bonafide_label: int | None) -> int:
    """A word; or a number, if `bonafide_label` says which number is bona fide."""
    if (label := word_label(text)) is not None:
        return label
    if not is_whole_number(text):
        raise ValueError(f"the label {text!r} is neither bonafide (real, live, genuine) nor attack (spoof, fake)")
    if bonafide_label is None:
        raise ValueError(
            f"the label {text!r} is a number, and data sets disagree on which number is live. "
            "Say which one is with --bonafide-label, or write bonafide and attack"
        )
    return BONAFIDE if int(re.split("[.,]", text)[0]) == bonafide_label else ATTACK


def word_split(text: str) -> str | None:
    """train, dev or test, for a word such as "Validation" or "test set"."""
    return SPLITS.get(re.sub(r"[\s_-]*set$", "", text.lower()))


def parse_split(text: str) -> str:
    split = word_split(text) if text else ""
    if split is None:
        raise ValueError(f"the split {text!r} is none of train, dev (val) and test")
    return split


def name_key(name: str) -> str:
    """Equal for names that differ only in letter case, or in how their accents are encoded."""
    return unicodedata.normalize("NFC", name.casefold())


def one_spelling(names: Sequence[str]) -> Sequence[str]:
    """Each name as it was first spelled. Gives `names` itself where that changes nothing."""
    first: dict[str, str] = {}
    spelling = {name: first.setdefault(name_key(name), name) for name in dict.fromkeys(names)}
    return names if len(first) == len(spelling) else [spelling[name] for name in names]
