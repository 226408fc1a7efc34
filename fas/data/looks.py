"""Tells pictures apart by what they show: digests for exact copies, and thumbnails for near ones.

A frame's look is a thumbnail of the whole picture and one of its face; a ready crop has the face's twice.
Its sketch is 16 fixed mixtures of each thumbnail's 72 values: too few to give a picture back, but they keep distances.
Differences are root mean squares in grey levels, or shares of the duller thumbnail's contrast.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

SIDE = 8  # of a thumbnail's brightness. Its two colour differences have 2 x 2 values each
GREYS = SIDE * SIDE
THUMBNAIL = GREYS + 8  # bytes
SKETCH = 16

LEAST_CONTRAST = 2  # grey levels. A flatter thumbnail says nothing
COPY_LEVELS = 1.5  # what re-encoding and resizing change
SAME_FACE = 0.5  # any match needs this, since a background alone is shared by everyone before one camera
SAME_PICTURE, SAME_POSE = 0.1, 0.2  # hardly anything moved
SAME_SCENE, STILL_LEVELS = 0.3, 1  # or something did, but half of the picture stayed within a grey level
SHORTEST_SEQUENCE = 8  # frames
USUAL_FACE_STEP = 0.65  # at most, in a sequence of one face. Two people are about 1 apart
LONGEST_STEP, CUT = 0.5, 5  # between two frames of a sequence; and how many usual steps make a cut

NEIGHBOURS = 8  # of each look, that are compared in full
TREES = 3


class Pairs(NamedTuple):
    """Places of frames that are near-identical, and whether each pair is even one picture."""

    first: np.ndarray
    second: np.ndarray
    is_copy: np.ndarray


def short_digest(content: bytes) -> int:
    """56 bits: among ten million, a false match has a chance of one in a thousand."""
    return int.from_bytes(hashlib.sha256(content).digest()[:7])


def thumbnail(image: Image.Image) -> bytes:
    small = image.resize((SIDE, SIDE), Image.Resampling.BILINEAR, reducing_gap=4).convert("YCbCr")
    return small.getchannel(0).tobytes() + np.asarray(small.reduce(SIDE // 2))[:, :, 1:].tobytes()


@dataclass(frozen=True)
class Looks:
    values: np.ndarray  # [N, 2, THUMBNAIL or SKETCH]: of the pictures, and of the faces
    contrast: np.ndarray  # [N, 2]

    @classmethod
    def of(cls, looks: Sequence[bytes]) -> "Looks":
        """An unknown look is flat, and so matches nothing."""
        joined = b"".join(look or bytes(2 * THUMBNAIL) for look in looks)
        values = np.frombuffer(joined, np.uint8).reshape(-1, 2, THUMBNAIL).astype(np.int16) - 128
        return cls(values, values[:, :, :GREYS].std(2, dtype=np.float32))

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, places: np.ndarray | slice) -> "Looks":
        return Looks(self.values[places], self.contrast[places])

    def sketches(self) -> np.ndarray:
        """[N, 2, SKETCH + 1] whole numbers, with the contrast last."""
        bits = np.unpackbits(np.frombuffer(hashlib.shake_128(b"fas").digest(THUMBNAIL * SKETCH // 8), np.uint8))
        signs = 2 * bits.reshape(THUMBNAIL, SKETCH).astype(np.float32) - 1
        mixtures = self.values @ signs / np.sqrt(THUMBNAIL, dtype=np.float32)
        return np.concatenate([mixtures, self.contrast[:, :, None]], 2).round().astype(np.int16)

    @classmethod
    def of_sketches(cls, sketches: np.ndarray) -> "Looks":
        return cls(sketches[:, :, :-1], sketches[:, :, -1].astype(np.float32))


def similar_pairs(looks: Looks, sides: np.ndarray) -> Pairs:
    """Among looks of different `sides`. Each is compared with its nearest only, so the time grows as N log N."""
    is_crop = (looks.values[:, 0] == looks.values[:, 1]).all(1)
    found = [Pairs(np.zeros(0, int), np.zeros(0, int), np.zeros(0, bool))]
    for part in (1,) if is_crop.all() else (0, 1):
        values, contrast = looks.values[:, part], looks.contrast[:, part]
        for leaf in _leaves(values):
            first, second = _nearest(values[leaf], contrast[leaf], sides[leaf])
            first, second = leaf[first], leaf[second]
            is_near, is_copy = _compare(looks[first], looks[second], is_crop[first] | is_crop[second])
            found.append(Pairs(first[is_near], second[is_near], is_copy[is_near]))
    return Pairs(*map(np.concatenate, zip(*found, strict=True)))


def follows_on(looks: Looks) -> np.ndarray:
    """For each look but the first, whether it goes on from the one before, as the next frame of a clip does.

    That is only asked of a list that runs like clips: most neighbours show one face, and are far more alike than
    frames that lie far apart. A step is then a cut if it is much larger than the usual one.
    """
    if len(looks) >= SHORTEST_SEQUENCE:
        steps, face_steps = _distances(looks[:-1], looks[1:]).T
        apart = np.median(_distances(looks, looks[np.roll(np.arange(len(looks)), len(looks) // 2)])[:, 0])
        usual = np.median(steps)
        if usual < apart / 2 and np.median(face_steps) < USUAL_FACE_STEP:
            return steps < min(LONGEST_STEP, apart / 2, CUT * usual)
    return np.zeros(len(looks) - 1, bool)


def _compare(first: Looks, second: Looks, faces_only: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each pair of looks: whether they are near-identical, and whether they are one picture."""
    for looks in (first, second):
        looks.values[faces_only, 0] = looks.values[faces_only, 1]
        looks.contrast[faces_only, 0] = looks.contrast[faces_only, 1]
    picture, face = _distances(first, second).T
    change = np.abs(first.values[:, 0].astype(np.float32) - second.values[:, 0])
    is_copy = (np.square(change).mean(1) < COPY_LEVELS**2) & (picture < SAME_POSE)
    is_still = (change[:, :GREYS] <= STILL_LEVELS).sum(1) >= GREYS // 2  # which a sketch is too short for
    is_same_pose = (picture < SAME_PICTURE) & (face < SAME_POSE)
    is_near = (face < SAME_FACE) & (picture < SAME_SCENE) & (is_copy | is_still | is_same_pose)
    return is_near, is_near & is_copy


def _distances(first: Looks, second: Looks) -> np.ndarray:
    """[N, 2]: between the pictures and between the faces, as shares of their contrast. Infinite if one is flat."""
    levels = np.sqrt(np.square(first.values.astype(np.float32) - second.values).mean(2))
    contrast = np.minimum(first.contrast, second.contrast)
    return np.where(contrast < LEAST_CONTRAST, np.inf, levels / np.maximum(contrast, LEAST_CONTRAST))


def _nearest(thumbnails: np.ndarray, contrast: np.ndarray, sides: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of places: each thumbnail with its nearest of other sides, if they could match at all."""
    values = thumbnails.astype(np.float32)  # whose sums are exact, so that every machine forms the same groups
    norms = np.square(values).sum(1)
    squares = norms[:, None] + norms - 2 * (values @ values.T)
    reach = values.shape[1] * np.square(SAME_FACE * contrast)
    is_close = (squares < reach[:, None]) & (sides[:, None] != sides)
    crowded = np.flatnonzero(is_close.sum(1) > NEIGHBOURS)
    if len(crowded):
        ranks = squares[crowded].astype(np.int64) * len(sides) + np.arange(len(sides))  # with no ties
        ranks[~is_close[crowded]] = np.iinfo(np.int64).max
        is_close[crowded] = ranks < np.partition(ranks, NEIGHBOURS, axis=1)[:, NEIGHBOURS, None]
    first, second = np.nonzero(np.triu(is_close | is_close.T))
    return first, second


def _leaves(thumbnails: np.ndarray) -> Iterator[np.ndarray]:
    """Overlapping sets of places, small enough to compare within: random planes halve the looks again and again."""
    most = 2048 if len(thumbnails) < 10_000 else 256
    random = np.random.default_rng(0)
    pending = [np.arange(len(thumbnails))] * (1 if len(thumbnails) <= most else TREES)
    while pending:
        places = pending.pop()
        if len(places) <= most:
            yield places
            continue
        one, other = thumbnails[random.choice(places, 2, replace=False)].astype(np.int32)
        heights = np.einsum("nd,d->n", thumbnails[places], one - other)
        pending += np.array_split(places[np.argsort(heights, kind="stable")], 2)
