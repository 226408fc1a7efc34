import io
import math
from types import SimpleNamespace

import av
import numpy as np
import pytest
from PIL import Image

from fas.faces.boxes import TOO_SMALL, given_box
from fas.faces.finding import look_at, look_at_still
from fas.faces.sampling import sample_clip
from fas.media.opening import open_media
from fas.settings.crop import CropSettings
from tests.media.samples import encode, number_shown, numbered
from tests.support import portrait, write_clip

WALL = Image.new("RGB", (256, 256), "beige")


@pytest.mark.parametrize(
    ("name", "text", "box"),
    [
        ("1_BB.txt", "56 56 112 112 0.99", (112, 224, 336, 672)),
        ("1_BB.txt", "-28 -5 56 33 0.99", (0, 0, 56, 112)),
        ("1_BB.TXT", "56 56 112 112 0.99", (112, 224, 336, 672)),
        ("1_BB.txt", "", None),
        ("1_BB.txt", "10 10 0 20 0.5", None),
        ("1_bbox_mtccnn.txt", "10.2,20,110,220,0.99\n1,2,3,4,5,6,7,8,9,10", (10, 20, 110, 220)),
    ],
)
def test_a_data_sets_own_boxes(tmp_path, name, text, box):
    (tmp_path / name).write_text(text)
    assert given_box(Image.new("RGB", (448, 896)), str(tmp_path / name)) == box


@pytest.mark.parametrize("margin", [0, 0.25])
def test_a_tight_crop_is_pillows(margin):
    random = np.random.default_rng(0)
    picture = Image.fromarray(random.integers(0, 256, (200, 300, 3), np.uint8))
    for _ in range(30):
        left, right = sorted(random.choice(301, 2, replace=False).tolist())
        top, bottom = sorted(random.choice(201, 2, replace=False).tolist())
        across, down = margin * (right - left), margin * (bottom - top)
        region = np.clip(np.round([left - across, top - down, right + across, bottom + down]), 0, [300, 200] * 2)
        expected = picture.crop(region.tolist()).resize((64, 64), Image.Resampling.BILINEAR)
        (face,) = look_at(picture, CropSettings(margin=margin, size=64), box=(left, top, right, bottom)).faces
        gaps = np.abs(np.asarray(face.crops["face"], int) - np.asarray(expected))
        assert gaps.max() <= 1 and gaps.mean() < 0.02  # only exact halves may round the other way


def test_the_context_is_a_square_around_the_box_cut_to_the_frame():
    (face,) = look_at(portrait(), CropSettings(size=96), box=(10, 100, 40, 140)).faces
    assert face.room == pytest.approx(math.sqrt(73 * 96) / 40)
    assert face.box_in_context == pytest.approx((10 / 73, 28 / 96, 40 / 73, 68 / 96))
    expected = portrait().crop((0, 72, 73, 168)).resize((96, 96), Image.Resampling.BILINEAR)
    np.testing.assert_allclose(face.crops["context"], np.asarray(expected, int), atol=1)


def test_without_context_every_view_is_the_tight_crop():
    (face,) = look_at(portrait(), CropSettings(context=0)).faces
    assert face.room == math.inf and face.crops["context"] == face.crops["face"]


def test_a_face_29_pixels_wide_is_not_usable():
    assert look_at(portrait().resize((86, 86)), CropSettings()).reason == TOO_SMALL


def test_a_large_photograph_is_decoded_no_finer_than_each_crop_needs(monkeypatch):
    photograph = Image.new("RGB", (3000, 3000), "grey")
    photograph.paste(portrait().resize((1280, 1280)), (800, 800))
    photograph.save(file := io.BytesIO(), "JPEG")
    for view, widths in (("context", {750}), ("face", {750, 1500})):
        still = open_media(file.getvalue())
        (face,) = look_at_still(still, CropSettings(), [view]).faces
        assert {picture.width for picture in still._pictures.values()} == widths
        assert np.abs((np.array(face.box) - 800) / 5 - [82, 62, 168, 172]).max() < 12
        (whole,) = look_at(photograph, CropSettings(), [view], face.box).faces
        assert np.abs(np.asarray(face.crops[view], int) - np.asarray(whole.crops[view])).mean() < 4


def test_a_part_of_a_clip_with_no_face_in_its_middle_gets_a_second_look(tmp_path):
    frames = [WALL, portrait(), WALL, WALL, WALL, portrait(), WALL, WALL, WALL]
    clip = open_media(write_clip(tmp_path / "a.mp4", frames))
    seen = sample_clip(clip, 3, lambda picture: look_at(picture, CropSettings()))
    assert [(number, len(sighting.faces)) for number, sighting in seen] == [(1, 1), (5, 1), (7, 0)]


@pytest.mark.parametrize("workers", [0, 2])
def test_frames_that_were_given_before_damage_showed_are_dropped(tmp_path, workers):
    path = encode(tmp_path / "a.mov", numbered(60), "mjpeg", pix_fmt="yuvj420p")
    content = path.read_bytes()
    with av.open(path) as container:
        for packet in list(container.demux())[40:60]:
            content = content.replace(bytes(packet), bytes(packet.size))
    clip, looked_at = open_media(content), []

    def look(picture):
        looked_at.append(number_shown(picture))
        return SimpleNamespace(faces=[number_shown(picture)])

    seen = [(number, sighting.faces[0]) for number, sighting in sample_clip(clip, 4, look, workers)]
    assert seen == [(5, 5), (15, 15), (25, 25), (35, 35)] and clip.damage
    assert 7 in looked_at  # as a clip of 60 frames is sampled
