"""Joins recordings that are really one: copies, and near-identical frames that no name ties together."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from fas.data.looks import as_array, similar_pairs
from fas.data.samples import Content, Sample

UNKNOWN = Content(0, 0, b"")


def with_groups(samples: Sequence[Sample]) -> list[Sample]:
    """Samples of joined recordings get a `group`, named after their content. The two classes are never joined."""
    contents = [sample.content or UNKNOWN for sample in samples]
    labels = np.array([sample.label for sample in samples])
    recordings = numbered(sample.recording for sample in samples)
    groups = recordings
    for digests in ([content.file for content in contents], [content.pixels for content in contents]):
        known = np.flatnonzero(digests)
        _, first, same = np.unique((2 * np.array(digests) + labels)[known], return_index=True, return_inverse=True)
        groups = _joined(groups, known, known[first[same]])

    first, second, is_copy = similar_pairs(as_array([content.look for content in contents]), groups)
    is_unnamed = np.array([not sample.video for sample in samples])
    subjects = numbered(sample.subject for sample in samples)
    may_be_one = is_unnamed[first] & is_unnamed[second] & (subjects[first] == subjects[second])
    is_joined = (labels[first] == labels[second]) & (is_copy | may_be_one)
    groups = _joined(groups, first[is_joined], second[is_joined])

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
