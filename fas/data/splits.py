"""Divides the source into training and validation, with no person or video on both sides."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence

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


def split_source(
    samples: Sequence[Sample], share: float, seed: int, format_1: bool = False
) -> tuple[list[Sample], list[Sample]]:
    """Training and validation samples. There are none of the latter unless they cover both classes.

    A domain with a dev split uses it. The others give up about `share` of each class.

    Args:
        format_1: split as that did, by names alone, so that its runs resume.
    """
    person = _person_by_name if format_1 else _person
    with_dev = {sample.domain for sample in samples if sample.split == "dev"}
    candidates = [sample for sample in samples if sample.domain not in with_dev]
    elsewhere = {person(sample) for sample in samples if sample.domain in with_dev}
    held = held_out(candidates, share, seed, elsewhere, person) if share else set()
    held |= {person(sample) for sample in samples if sample.split == "dev"}
    training: list[Sample] = []
    validation: list[Sample] = []
    for sample in samples:
        # A domain's own splits stand as they are given, and the check of overlap reports it if they share anything.
        is_held = sample.split == "dev" if sample.domain in with_dev else person(sample) in held
        (validation if is_held else training).append(sample)
    if not format_1:
        validation = _without_copies(validation, training)
    if len({sample.label for sample in validation}) < 2:
        return [sample for sample in samples if sample.split != "dev"], []
    return training, _thinned(validation)


def _without_copies(validation: list[Sample], training: list[Sample]) -> list[Sample]:
    """One picture may be listed under two subjects, or with both labels."""
    groups = {sample.group for sample in training if sample.group}
    crops = {sample.content.pixels for sample in training if sample.content}

    def is_copy(sample: Sample) -> bool:
        return sample.group in groups or (sample.content is not None and sample.content.pixels in crops)

    return [sample for sample in validation if sample.split == "dev" or not is_copy(sample)]


def _person(sample: Sample) -> Person:
    return sample.person


def _person_by_name(sample: Sample) -> Person:
    return (sample.subject,) if sample.subject else (sample.domain, sample.video or sample.origin)


def held_out(
    samples: list[Sample],
    share: float,
    seed: int,
    barred: Collection[Person] = (),
    person_of: Callable[[Sample], Person] = _person,
) -> set[Person]:
    """People who make up about `share` of each domain and class, and never all that is left of one."""
    groups: dict[Person, Counter[Cell]] = defaultdict(Counter)
    for sample in samples:
        groups[person_of(sample)][sample.domain, sample.label] += 1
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
