"""Divides the source into training and validation, with no person or video on both sides."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from fas.data.samples import Person, Sample

Cell = tuple[str, int]  # a domain and a class
MAX_VALIDATION = 4096  # frames; more would not move the choice of checkpoint, and would slow training


def cells(samples: Sequence[Sample]) -> dict[Cell, list[Sample]]:
    """Bona fide cells first, each class's in the order of the domains' names."""
    found = defaultdict(list)
    for sample in samples:
        found[sample.domain, sample.label].append(sample)
    return dict(sorted(found.items(), key=lambda item: item[0][::-1]))


def split_source(samples: Sequence[Sample], share: float, seed: int) -> tuple[list[Sample], list[Sample]]:
    """Training and validation samples. There are none of the latter unless they cover both classes.

    A domain with a dev split uses it. The others give up about `share` of each class.
    """
    with_dev = {sample.domain for sample in samples if sample.split == "dev"}
    candidates = [sample for sample in samples if sample.domain not in with_dev]
    elsewhere = {sample.person for sample in samples if sample.domain in with_dev}
    held = held_out(candidates, share, seed, elsewhere) if share else set()
    held |= {sample.person for sample in samples if sample.split == "dev"}
    validation = [s for s in samples if s.split == "dev" or (s.person in held and s.domain not in with_dev)]
    if len({sample.label for sample in validation}) < 2:
        return [sample for sample in samples if sample.split != "dev"], []
    # A domain's own train split stands as it is given, and `leaks` reports it if it overlaps.
    training = [s for s in samples if s.split != "dev" and (s.domain in with_dev or s.person not in held)]
    return training, _thinned(validation)


def held_out(samples: list[Sample], share: float, seed: int, barred: Collection[Person] = ()) -> set[Person]:
    """People who make up about `share` of each domain and class, and never all that is left of one."""
    groups: dict[Person, Counter[Cell]] = defaultdict(Counter)
    for sample in samples:
        groups[sample.person][sample.domain, sample.label] += 1
    total = Counter((sample.domain, sample.label) for sample in samples)
    people = [person for person in groups if person not in barred]
    order = [people[i] for i in np.random.default_rng(seed).permutation(len(people))]
    held: set[Person] = set()
    taken: Counter[Cell] = Counter()

    def take(person: Person) -> None:
        if person not in held and all(taken[cell] + size < total[cell] for cell, size in groups[person].items()):
            held.add(person)
            taken.update(groups[person])

    def distance(cell: Cell, more: int) -> float:
        return abs((taken[cell] + more) / total[cell] - share)

    for person in order:
        if sum(distance(cell, size) - distance(cell, 0) for cell, size in groups[person].items()) < 0:
            take(person)
    for person in sorted(order, key=lambda person: groups[person].total()):  # where every group overshoots
        if not all(taken[cell] for cell in groups[person]):
            take(person)
    return held


def _thinned(samples: list[Sample]) -> list[Sample]:
    if len(samples) <= MAX_VALIDATION:
        return samples
    parts = cells(samples).values()
    most = max(1, MAX_VALIDATION // len(parts))
    return [part[i] for part in parts for i in np.linspace(0, len(part) - 1, min(most, len(part))).astype(int)]


def overlap(first: Sequence[Sample], second: Sequence[Sample]) -> tuple[set[str], set[str]]:
    """The files, and the subjects, that both have."""
    files = {sample.origin for sample in first} & {sample.origin for sample in second}
    return files, ({sample.subject for sample in first} & {sample.subject for sample in second}) - {""}


def leaks(samples: Sequence[Sample]) -> list[str]:
    """The subjects and videos that lie in more than one split."""
    splits = defaultdict(set)
    for sample in samples:
        if sample.split and sample.subject:
            splits[f"subject {sample.subject}"].add(sample.split)
        elif sample.split and sample.video:
            splits[f"video {sample.video} of {sample.domain or 'the manifest'}"].add(sample.split)
    return [f"{name} is in {' and '.join(sorted(found))}" for name, found in splits.items() if len(found) > 1]
