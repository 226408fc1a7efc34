"""Joins recordings that are really one: copies, and near-identical frames that no name ties together."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from fas.data.looks import Looks, follows_on, similar_pairs
from fas.data.samples import Content, Sample

UNKNOWN = Content(0, 0, b"")

Links = tuple[np.ndarray, np.ndarray]  # the places of samples that belong together, pair by pair


def with_groups(samples: Sequence[Sample]) -> list[Sample]:
    """Samples of joined recordings get a `group`, named after their content. The two classes are never joined."""
    contents = [sample.content or UNKNOWN for sample in samples]
    labels = np.array([sample.label for sample in samples])
    recordings = numbered(sample.recording for sample in samples)
    looks = Looks.of([content.look for content in contents])
    groups = _joined(recordings, *_equal([content.file for content in contents], labels))
    groups = _joined(groups, *_equal([content.pixels for content in contents], labels))
    groups = _joined(groups, *_in_sequence(samples, looks))
    groups = _joined(groups, *_alike(samples, looks, labels, groups))

    sizes = np.bincount(groups[np.unique(recordings, return_index=True)[1]])  # in recordings
    names: dict[int, str] = {}
    grouped = list(samples)
    for place in np.flatnonzero(sizes[groups] > 1).tolist():
        name = names.setdefault(groups[place], f"g{contents[place].pixels:014x}{labels[place]}")
        grouped[place] = replace(samples[place], group=name)
    return grouped


def numbered(keys: Iterable[Hashable]) -> np.ndarray:
    numbers: dict[Hashable, int] = defaultdict(lambda: len(numbers))
    return np.fromiter((numbers[key] for key in keys), np.int64)


def _equal(digests: list[int], labels: np.ndarray) -> Links:
    known = np.flatnonzero(digests)
    keys = 2 * np.array(digests) + labels
    _, first, same = np.unique(keys[known], return_index=True, return_inverse=True)
    return known, known[first[same]]


def _in_sequence(samples: Sequence[Sample], looks: Looks) -> Links:
    """Frames are mostly listed in the order in which they were taken."""
    sequences: dict[Hashable, list[int]] = defaultdict(list)
    for place, sample in enumerate(samples):
        if not sample.video:
            sequences[sample.domain, sample.subject, sample.label].append(place)
    earlier, later = [np.zeros(0, int)], [np.zeros(0, int)]
    for places in map(np.array, sequences.values()):
        follows = follows_on(looks[places])
        earlier.append(places[:-1][follows])
        later.append(places[1:][follows])
    return np.concatenate(earlier), np.concatenate(later)


def _alike(samples: Sequence[Sample], looks: Looks, labels: np.ndarray, groups: np.ndarray) -> Links:
    """Names part near-identical frames, but not copies."""
    first, second, is_copy = similar_pairs(looks, groups)
    is_unnamed = np.array([not sample.video for sample in samples])
    subjects = numbered(sample.subject for sample in samples)
    may_be_one = is_unnamed[first] & is_unnamed[second] & (subjects[first] == subjects[second])
    is_joined = (labels[first] == labels[second]) & (is_copy | may_be_one)
    return first[is_joined], second[is_joined]


def _joined(groups: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The groups, once those of each pair of places are one."""
    is_apart = groups[first] != groups[second]
    if not is_apart.any():
        return groups
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    ends = groups[first[is_apart]], groups[second[is_apart]]
    links = coo_array((np.ones(is_apart.sum(), bool), ends), shape=(len(groups), len(groups)))
    return connected_components(links, directed=False)[1][groups]
