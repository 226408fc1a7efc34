import numpy as np
import pytest
from PIL import Image

from fas.faces.crops import find_faces, given_box
from fas.settings.crop import CropSettings
from tests.media.samples import write_bomb  # noqa: F401
from tests.support import portrait


@pytest.mark.parametrize("scale", [1, 6])
def test_the_face_is_found_at_any_resolution(scale):
    (box,) = find_faces(portrait().resize((256 * scale,) * 2), CropSettings())
    assert np.abs(np.array(box) / scale - [82, 62, 168, 172]).max() < 12


@pytest.mark.parametrize("size", [(640, 480), (8, 8), (3000, 25)])
def test_a_blank_wall_has_no_face(size):
    assert find_faces(Image.new("RGB", size, "beige"), CropSettings()) == []


@pytest.mark.parametrize(
    ("name", "text", "box"),
    [
        ("1_BB.txt", "56 56 112 112 0.99", (112, 224, 336, 672)),
        ("1_BB.txt", "-28 -5 56 33 0.99", (0, 0, 56, 112)),
        ("1_BB.txt", "", None),
        ("1_BB.txt", "10 10 0 20 0.5", None),
        ("1_bbox_mtccnn.txt", "10.2,20,110,220,0.99\n1,2,3,4,5,6,7,8,9,10", (10, 20, 110, 220)),
    ],
)
def test_a_data_sets_own_boxes(tmp_path, name, text, box):
    (tmp_path / name).write_text(text)
    assert given_box(Image.new("RGB", (448, 896)), str(tmp_path / name)) == box


@pytest.mark.parametrize("angle", [-20, 0, 15])
def test_the_cascade_agrees_with_facenet_pytorchs_own(angle):
    from facenet_pytorch import MTCNN

    frame = Image.new("RGB", (480, 300), "grey")
    frame.paste(portrait().rotate(angle))
    frame.paste(portrait().resize((120, 120)), (330, 150))
    expected = MTCNN(min_face_size=24).detect(frame)[0].astype(float)
    np.testing.assert_allclose(find_faces(frame, CropSettings()), expected, atol=6)
