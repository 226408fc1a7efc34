"""The one check of whether two sets of samples overlap: by content, by recording and by person.

One side is a record of digests, which is what a run keeps of its data. Paths play no part, except that a run of
format 1 has nothing else.
"""

import hashlib
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from fas.data.groups import UNKNOWN, numbered
from fas.data.looks import SKETCH, Looks, short_digest, similar_pairs
from fas.data.samples import Content, Sample, listing
from fas.labels import name_key
from fas.media.clips import evenly_spaced
from fas.progress import log

Record = Mapping[str, np.ndarray]  # by "ROLE/PART"
TRAINED, TUNED = "trained", "tuned"  # the roles. Tuning frames chose a checkpoint or a threshold
INCOMPLETE = "incomplete"  # a key of a record that does not know the content of all that it stands for
MAX_SKETCHES = 50_000  # for each role: 3.6 MB of a run's model file. Digests are kept of every frame

# A name that many unrelated data sets would use, such as 7, s01 or subject_12.
_GENERIC = re.compile(r"(subject|subj|sub|person|user|client|participant|face|[a-z]{1,2})?[\W\d_]*")


class Match(IntEnum):
    """How a sample relates to a record, from the weakest evidence to the strongest."""

    NONE = 0
    NAMESAKE = 1  # its subject has a generic name that another domain of the record uses
    PERSON = 2
    NEAR = 3  # near-identical to a frame, where no name tells the recordings apart
    RECORDING = 4
    COPY = 5  # re-encoded or resized
    EXACT = 6


@dataclass(frozen=True)
class Overlap:
    """For each sample, its `Match` with what a run was trained on, and with what tuned it."""

    samples: Sequence[Sample]
    trained: np.ndarray
    tuned: np.ndarray
    is_complete: bool

    @property
    def never_saw(self) -> bool:
        return self.is_complete and not self.trained.any() and not self.tuned.any()

    def notes(self, what: str = "these frames") -> list[str]:
        """A sentence for each way in which figures on these samples would be too good."""
        notes = []

        def count(is_meant: np.ndarray, sentence: str) -> None:
            if is_meant.any():
                notes.append(sentence.format(f"{is_meant.sum():,} of {what} ({len(self.samples):,} in all)"))

        def name(is_meant: np.ndarray, sentence: str) -> None:
            if subjects := sorted({self.samples[place].subject for place in np.flatnonzero(is_meant).tolist()}):
                notes.append(f"{sentence}:{listing(subjects, 5)}")

        count(
            self.trained >= Match.RECORDING,
            "The run was trained on {}, or on their copies or recordings, so the figures are too good",
        )
        count(self.trained == Match.NEAR, "Training had near-identical frames to {}, which flatters the figures")
        count(
            (self.tuned >= Match.NEAR) & (self.trained < Match.NEAR),
            "The run's checkpoint or threshold was chosen on {}, which flatters the figures",
        )
        strongest = np.maximum(self.trained, self.tuned)
        name(strongest == Match.PERSON, f"These subjects of {what} are learned from too, which flatters the figures")
        name(
            strongest == Match.NAMESAKE,
            f"These subjects of {what} are learned from too, unless another domain's are other people of that name",
        )
        if not self.is_complete:
            notes.append("The run does not record the content of all its data, so moved or copied files go unnoticed")
        return notes


def remember(
    trained: Sequence[Sample], tuned: Sequence[Sample] = (), earlier: Record | None = None
) -> dict[str, np.ndarray]:
    """A record of these samples, added to an `earlier` one. If that is empty, its data is unknown."""
    record = dict(earlier or {})
    if earlier is not None and not earlier:
        record[INCOMPLETE] = np.ones(1, np.uint8)
    for role, samples in ((TRAINED, trained), (TUNED, tuned)):
        for part, values in _parts(samples).items():
            name = f"{role}/{part}"
            merged = np.concatenate([record[name], values]) if name in record else values
            record[name] = _thinned(merged) if part == "sketches" else np.unique(merged)
    return record


def remember_paths(trained: np.ndarray, tuned: Iterable[str]) -> dict[str, np.ndarray]:
    """The record of a format 1 run: hashes of its training files' paths, and its validation files' paths."""
    return {
        f"{TRAINED}/paths": trained,
        f"{TUNED}/paths": np.array([_path_digest(path) for path in tuned], np.int64),
        INCOMPLETE: np.ones(1, np.uint8),
    }


def find_overlap(samples: Sequence[Sample], record: Record) -> Overlap:
    is_complete = bool(record) and INCOMPLETE not in record
    return Overlap(samples, _matches(samples, record, TRAINED), _matches(samples, record, TUNED), is_complete)


def matches(samples: Sequence[Sample], others: Sequence[Sample]) -> np.ndarray:
    """Each sample's own `Match` with the others, where both are at hand."""
    return _own_matches(samples, _parts(others))


def with_both_labels(samples: Sequence[Sample], least: Match = Match.EXACT) -> list[Sample]:
    """The attacks whose picture is listed as bona fide too."""
    attacks = [sample for sample in samples if sample.label]
    live = _parts([sample for sample in samples if not sample.label])
    if least > Match.COPY:
        del live["sketches"]
    found = _own_matches(attacks, live, any_label=True)
    return [attacks[place] for place in np.flatnonzero(found >= least)]


def warn_of_both_labels(samples: Sequence[Sample]) -> None:
    if files := sorted({sample.origin for sample in with_both_labels(samples)}):
        log.warning(f"These attacks are listed as bona fide too, so one of the labels is wrong:{listing(files, 5)}")


def _matches(samples: Sequence[Sample], record: Record, role: str) -> np.ndarray:
    """Where one frame is known, so is the rest of its recording."""
    parts = {name.removeprefix(f"{role}/"): values for name, values in record.items() if name.startswith(f"{role}/")}
    found = _own_matches(samples, parts)
    if (found >= Match.NEAR).any():
        recordings = numbered(sample.recording for sample in samples)
        scenes = numbered(sample.scene for sample in samples)
        is_known = np.isin(recordings, recordings[found >= Match.RECORDING])
        is_near = np.isin(scenes, scenes[found >= Match.NEAR])
        found = np.maximum.reduce([found, is_known * Match.RECORDING, is_near * Match.NEAR])
    return found


def _own_matches(samples: Sequence[Sample], parts: Record, any_label: bool = False) -> np.ndarray:
    found = np.zeros(len(samples), np.int64)

    def mark(match: Match, part: str, digest: Callable[[Sample], int]) -> None:
        if len(parts.get(part, ())):
            is_known = np.isin(_digests(samples, digest), parts[part])
            np.maximum(found, is_known * match, out=found)

    mark(Match.NAMESAKE, "names", _name)
    mark(Match.PERSON, "people", _person)
    # A video file is known by its content, so its name may be given to another.
    mark(Match.RECORDING, "recordings", lambda sample: 0 if _content(sample).from_clip else _recording(sample))
    mark(Match.EXACT, "content", lambda sample: _content(sample).file)
    mark(Match.EXACT, "content", lambda sample: _content(sample).pixels)
    mark(Match.EXACT, "paths", lambda sample: _path_digest(sample.origin))
    if len(parts.get("sketches", ())) and samples:
        np.maximum(found, _sketch_matches(_sketches(samples), parts["sketches"], any_label), out=found)
    return found


def _sketch_matches(own: np.ndarray, known: np.ndarray, any_label: bool) -> np.ndarray:
    both = np.concatenate([own, known])
    labels, is_named = both[:, 0], both[:, 1].astype(bool)
    sides = np.arange(len(both)) >= len(own)
    first, second, is_copy = similar_pairs(Looks.of_sketches(both[:, 2:].reshape(-1, 2, SKETCH + 1)), sides)
    counts = any_label | (labels[first] == labels[second])
    places = np.minimum(first, second)
    found = np.zeros(len(own), np.int64)
    found[places[counts & ~(is_named[first] & is_named[second])]] = Match.NEAR
    found[places[counts & is_copy]] = Match.COPY
    return found


def _parts(samples: Sequence[Sample]) -> dict[str, np.ndarray]:
    def known(*digests: Callable[[Sample], int]) -> np.ndarray:
        values = np.concatenate([_digests(samples, digest) for digest in digests])
        return np.unique(values[values != 0])

    return {
        "content": known(lambda sample: _content(sample).file, lambda sample: _content(sample).pixels),
        "recordings": known(_recording),
        "people": known(_person),
        "names": known(_name),
        "sketches": _sketches(samples),
    }


def _sketches(samples: Sequence[Sample]) -> np.ndarray:
    """A row for each: its label, whether its recording has a name, and its sketch. Runs get shared, so no more."""
    facts = np.array([(sample.label, bool(sample.video)) for sample in samples], np.int16).reshape(-1, 2)
    sketches = Looks.of([_content(sample).look for sample in samples]).sketches()
    return np.hstack([facts, sketches.reshape(-1, 2 * (SKETCH + 1))])


def _thinned(rows: np.ndarray) -> np.ndarray:
    as_bytes = np.ascontiguousarray(rows).view(f"V{rows.shape[1] * rows.itemsize}")
    distinct = np.sort(np.unique(as_bytes, return_index=True)[1])
    return rows[distinct[evenly_spaced(len(distinct), MAX_SKETCHES)]]


def _digests(samples: Sequence[Sample], digest: Callable[[Sample], int]) -> np.ndarray:
    """0 where a sample has none."""
    return np.fromiter(map(digest, samples), np.int64, len(samples))


def _content(sample: Sample) -> Content:
    return sample.content or UNKNOWN


def _scope(sample: Sample) -> str:
    """Within what a short name means one thing: a domain that the user named, or else the files' folder."""
    return sample.origin.rpartition("/")[0] if sample.domain_is_guessed else sample.domain


def _recording(sample: Sample) -> int:
    if not sample.video:
        return 0
    return _digest(_scope(sample), str(sample.label), sample.subject, sample.attack_type, sample.video)


def _person(sample: Sample) -> int:
    if not sample.subject:
        return 0
    is_generic = _GENERIC.fullmatch(sample.subject.casefold())
    return _digest(_scope(sample) if is_generic else "", sample.subject)


def _name(sample: Sample) -> int:
    return _digest(sample.subject) if sample.subject else 0


def _digest(*names: str) -> int:
    return short_digest(name_key("\0".join(names)).encode(errors="replace"))


def _path_digest(path: str) -> int:
    return int.from_bytes(hashlib.blake2b(path.encode(), digest_size=7).digest())
