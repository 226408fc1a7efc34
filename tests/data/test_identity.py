"""Which samples are one, and which a run has seen."""

import io
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from fas.data.groups import with_groups
from fas.data.identity import Match, find_overlap, remember, with_both_labels
from fas.data.looks import THUMBNAIL, Looks, short_digest, similar_pairs, thumbnail
from fas.data.samples import Content, Sample
from fas.data.splits import split_source
from tests.support import fas_command


def scene(seed):
    pixels = np.random.default_rng(seed).integers(30, 220, (6, 6, 3), np.uint8)
    return Image.fromarray(pixels).resize((192, 192), Image.Resampling.BICUBIC)


def moment(seed, shift):
    """A frame of a clip, in which the middle has moved a little."""
    picture = scene(seed)
    picture.paste(picture.crop((64 + shift, 64, 128 + shift, 128)), (64, 64))
    return picture


def shaken(seed):
    return scene(seed).resize((192, 192), box=(1.5, 0, 192, 192)).point(lambda level: level + 1)


def reencoded(picture):
    file = io.BytesIO()
    picture.resize((150, 150)).save(file, "JPEG", quality=70)
    return Image.open(file).resize(picture.size)


def face_of(picture):
    return picture.crop((64, 64, 128, 128))


def sample(picture, label=0, ready=False, **names):
    face = picture if ready else face_of(picture)
    digest = short_digest(picture.tobytes())
    content = Content(digest, short_digest(face.tobytes()), thumbnail(picture) + thumbnail(face))
    return Sample(names.pop("path", f"/{digest}/a.png"), label, content=content, **names)


NAMED = {"domain": "door", "video": "recording-00", "subject": "1"}


@pytest.mark.parametrize(
    ("trained_as", "new", "expected"),
    [
        (NAMED, sample(scene(0), path="/moved.png"), Match.EXACT),
        (NAMED, sample(scene(0), label=1), Match.EXACT),
        (NAMED, sample(face_of(scene(0)), ready=True), Match.EXACT),
        (NAMED, sample(reencoded(scene(0)), video="other"), Match.COPY),
        (NAMED, sample(reencoded(face_of(scene(0))), ready=True), Match.COPY),
        (NAMED, sample(scene(1), **NAMED), Match.RECORDING),
        (NAMED, sample(shaken(0)), Match.NEAR),
        (NAMED, sample(shaken(0), label=1), Match.NONE),
        (NAMED, sample(scene(1), domain="Door", subject="1"), Match.PERSON),
        ({"subject": "Ann Lee"}, sample(scene(1), domain="desk", subject="ann lee"), Match.PERSON),
        (NAMED, sample(scene(1), **NAMED | {"domain": "desk"}), Match.NAMESAKE),
        (NAMED, sample(scene(1), domain_is_guessed=True, **NAMED), Match.NAMESAKE),
        ({"domain": "door", "video": "1"}, sample(scene(1), domain="desk", video="1"), Match.NONE),
        ({"path": "/a.png"}, sample(scene(1), path="/a.png"), Match.NONE),
    ],
)
def test_what_counts_as_seen(trained_as, new, expected):
    overlap = find_overlap([new], remember([sample(scene(0), **trained_as), sample(scene(2))]))
    assert overlap.trained.tolist() == [expected]
    assert overlap.never_saw == (expected == Match.NONE) == (not overlap.notes())


def test_one_known_frame_gives_its_recording_away():
    new = [sample(scene(0), video="x"), sample(scene(1), video="x"), sample(scene(2), video="y")]
    overlap = find_overlap(new, remember([sample(scene(0))]))
    assert overlap.trained.tolist() == [Match.EXACT, Match.RECORDING, Match.NONE]


def test_a_record_keeps_tuning_frames_and_an_earlier_runs_data():
    first, second, third, new = (sample(scene(seed)) for seed in range(4))
    record = remember([third], earlier=remember([first], tuned=[second]))
    overlap = find_overlap([first, second, third, new], record)
    assert (overlap.trained > 0).tolist() == [True, False, True, False]
    assert (overlap.tuned > 0).tolist() == [False, True, False, False]
    assert find_overlap([new], record).never_saw
    assert not find_overlap([new], {}).never_saw
    assert not find_overlap([new], remember([third], earlier={})).never_saw


def test_unnamed_frames_of_a_clip_are_one_and_stay_on_one_side_of_a_split():
    samples = with_groups([sample(moment(clip, shift), clip % 2) for shift in range(0, 12, 2) for clip in range(20)])
    assert len({s.scene for s in samples}) == 20
    assert all(s.scene == samples[place % 20].scene for place, s in enumerate(samples))
    training, validation = split_source(samples, 0.2, seed=0)
    assert len(validation) == 24
    assert {s.scene for s in training}.isdisjoint(s.scene for s in validation)
    by_name = split_source([replace(s, group="") for s in samples], 0.2, seed=0)[1]
    assert [s.path for s in split_source(samples, 0.2, seed=0, format_1=True)[1]] == [s.path for s in by_name]


def test_a_moving_camera_is_followed_through_frames_in_order_and_no_further():
    def panned(clip, step):
        return scene(clip).resize((288, 288)).crop((4 * step, 0, 4 * step + 192, 192))

    frames = [sample(panned(clip, step)) for clip in range(3) for step in range(8)]
    scenes = [s.scene for s in with_groups(frames)]
    assert scenes == [scenes[0]] * 8 + [scenes[8]] * 8 + [scenes[16]] * 8
    assert len(set(scenes)) == 3
    in_no_order = [frames[place] for place in np.random.default_rng(0).permutation(24)]
    assert len({s.scene for s in with_groups(in_no_order)}) > 12


def test_names_part_near_identical_frames_but_not_copies():
    pictures = [scene(0), scene(0), reencoded(scene(0)), moment(0, 8)]
    samples = with_groups([sample(picture, video=str(number)) for number, picture in enumerate(pictures)])
    assert [s.scene == samples[0].scene for s in samples] == [True, True, True, False]


def test_other_faces_before_one_background_and_flat_pictures_are_not_joined():
    pictures = [scene(0) for _ in range(5)]
    for seed, picture in enumerate(pictures, 1):
        picture.paste(scene(seed).resize((64, 64)), (64, 64))
    noise = np.random.default_rng(0).integers(100, 140, (5, 192, 192, 3), np.uint8)
    assert not any(s.group for s in with_groups([sample(p) for p in [*pictures, *map(Image.fromarray, noise)]]))


def test_a_picture_with_both_labels_is_found_and_joins_nothing():
    samples = with_groups([sample(scene(0)), sample(scene(0), 1, path="/copy.png"), sample(scene(1), 1)])
    assert [s.path for s in with_both_labels(samples)] == ["/copy.png"]
    assert not any(s.group for s in samples)


def test_copies_are_found_among_more_looks_than_can_all_be_compared():
    random = np.random.default_rng(0)
    looks = random.integers(10, 240, (6000, 2, THUMBNAIL))
    both = np.concatenate([looks, looks + random.integers(-1, 2, looks.shape)]).astype(np.uint8)
    pairs = similar_pairs(Looks.of([look.tobytes() for look in both]), np.arange(len(both)))
    assert (abs(pairs.first - pairs.second) == 6000).all()
    assert len(np.unique(np.minimum(pairs.first, pairs.second))) == 6000


def test_check_lists_copies_across_splits_and_labels(tmp_path):
    pictures = {
        "train/live/a.png": scene(0),
        "test/live/copy.png": scene(0),
        "train/live/b.png": scene(1),
        "test/live/smaller.png": reencoded(scene(1)),
        "train/spoof/mislabelled.png": scene(1),
        "test/spoof/fine.png": scene(2),
    }
    for name, picture in pictures.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        picture.save(tmp_path / name)
    problems = fas_command("check", tmp_path, "--cropped", status=1).out.partition("Problems:")[2]
    assert [line.split()[0].rpartition("/")[2] for line in problems.strip().splitlines()] == [
        "copy.png",
        "smaller.png",
        "mislabelled.png",
    ]
