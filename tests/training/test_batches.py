import sys
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fas import FasError
from fas.data.manifest import read_manifest
from fas.data.samples import Sample
from fas.data.splits import cells, split_source
from fas.runs.inputs import as_floats
from fas.settings.training import TrainSettings
from fas.training import resident
from fas.training.batches import Sampler
from tests.conftest import HAS_GPU
from tests.support import write_dataset

SIZES = {("a", 0): 7, ("a", 1): 30, ("b", 0): 4, ("b", 1): 9, ("c", 1): 5}
SAMPLES = [
    Sample(f"/{domain}{label}{i}", label, domain) for (domain, label), size in SIZES.items() for i in range(size)
]


def test_batches_are_balanced_in_a_fixed_layout_and_cover_everything():
    sampler = Sampler(SAMPLES, TrainSettings(batch_size=12))
    assert (sampler.size, sampler.layout.style, sampler.layout.labels.tolist()) == (10, (2, 2), [0] * 4 + [1] * 6)
    assert sampler.layout.domains.tolist() == [0, 0, 1, 1, 0, 0, 1, 1, 2, 2]
    assert "".join(f"{s.domain}{s.label}" for s in sampler.samples(3)) == "a0a0b0b0a1a1b1b1c1c1"
    seen = Counter(s.path for step in range(15) for s in sampler.samples(step) if (s.domain, s.label) == ("a", 1))
    assert len(seen) == 30
    with pytest.raises(FasError, match="at least 5"):
        Sampler(SAMPLES, TrainSettings(batch_size=4))


def test_ranks_and_passes_share_out_one_larger_batch():
    whole = Counter(Sampler(SAMPLES, TrainSettings(batch_size=20)).samples(6))
    ranks = [Sampler(SAMPLES, TrainSettings(batch_size=10), rank, 2).samples(6) for rank in (0, 1)]
    assert ranks[0] != ranks[1]
    assert (
        Counter(ranks[0] + ranks[1])
        == whole
        == Counter(Sampler(SAMPLES, TrainSettings(batch_size=20, accumulate=2)).samples(6))
    )


@pytest.mark.gpu
@pytest.mark.parametrize("room", [0, 5, 1000])
def test_resident_crops_give_the_same_batches_and_are_decoded_once(tmp_path, monkeypatch, room):
    device = torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")
    assert not HAS_GPU or resident.spare_bytes(device) < torch.cuda.mem_get_info(device)[0]
    samples = read_manifest(write_dataset(tmp_path, "ab", subjects=2, frames=1))
    sampler, steps = Sampler(samples, TrainSettings(batch_size=24, accumulate=2)), range(3, 8)
    load, loads = resident.load_crops, []
    monkeypatch.setattr(resident, "load_crops", lambda paths, *rest: loads.append(paths) or load(paths, *rest))
    monkeypatch.setattr(resident, "spare_bytes", lambda _: room * 8 * 8 * 3)
    found = list(resident.resident_batches(sampler, steps, (8, 8), 3, device))
    expected = list(sampler.batches(steps, (8, 8), 0, pin=False))
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_device=False)
    decoded = Counter(path for paths in loads for path in paths)
    assert list(decoded.values()).count(1) == min(room, len(samples))


def test_loading_a_batch_interns_no_string(tmp_path, monkeypatch):
    """As pathlib would. Python rebuilds its table of them every so many, and resident memory then jumps."""
    sampler = Sampler(read_manifest(write_dataset(tmp_path, "a", subjects=1)), TrainSettings(batch_size=4))
    batches, interned = sampler.batches(range(2), (8, 8), 0, pin=False), []
    next(batches)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "intern", lambda text: interned.append(text) or text)
        next(batches)
    assert not interned


def test_views_flip_and_stay_inside_the_image():
    views = Sampler(SAMPLES, TrainSettings(batch_size=200)).views(0, SAMPLES[:1] * 200)
    assert 60 < (views[:, 0, 0] < 0).sum() < 140
    assert (views.abs().sum(2) <= 1 + 1e-6).all() and views[:, 1, 1].min() >= 0.85
    images = torch.randint(256, (5, 8, 8, 3), dtype=torch.uint8)
    plain = Sampler(SAMPLES, TrainSettings(batch_size=5, flip=False, min_crop=1)).views(0, SAMPLES[:5])
    torch.testing.assert_close(as_floats(images, plain), images.permute(0, 3, 1, 2) / 255)
    torch.testing.assert_close(as_floats(images, plain * torch.tensor([-1, 1, 1])), as_floats(images).flip(3))


@given(
    st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 1), st.integers(0, 6), st.integers(1, 9)), max_size=25),
    st.booleans(),
)
def test_no_person_is_on_both_sides_and_every_cell_still_trains(videos, subjects):
    samples = [
        Sample(f"/{video}-{frame}", label, domain, str(video), str(subject) if subjects else "")
        for video, (domain, label, subject, frames) in enumerate(videos)
        for frame in range(frames)
    ]
    training, validation = split_source(samples, 0.2, seed=0)
    assert Counter(training + validation) == Counter(samples)
    assert not {s.person for s in training} & {s.person for s in validation}
    assert set(cells(training)) == set(cells(samples))
    assert {s.label for s in validation} in (set(), {0, 1})


def test_about_a_fifth_is_held_out_unless_there_is_a_dev_split():
    samples = [
        Sample(f"/{d}{i}", i % 2, d, subject=f"{d}{i // 4}", split="dev" * (d == "b" and i < 8))
        for d in "ab"
        for i in range(200)
    ]
    assert Counter(s.domain for s in split_source(samples, 0.2, seed=1)[1]) == {"a": 40, "b": 8}
