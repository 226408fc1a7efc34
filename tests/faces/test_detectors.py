import facenet_pytorch
import numpy as np
import pytest
from PIL import Image, ImageOps

from fas.faces import mtcnn_networks
from fas.faces.finding import find_faces
from fas.settings.crop import CropSettings
from tests.support import portrait

BOTH = pytest.mark.parametrize("settings", [CropSettings(), CropSettings(detector="mtcnn")], ids=["default", "mtcnn"])
FACE = [82, 62, 168, 172]


@BOTH
@pytest.mark.parametrize("scale", [1, 6])
def test_the_face_is_found_at_any_resolution(settings, scale):
    (box,) = find_faces(portrait().resize((256 * scale,) * 2), settings)
    assert np.abs(np.array(box) / scale - FACE).max() < 12


@BOTH
@pytest.mark.parametrize("size", [(640, 480), (8, 8), (1, 1), (3000, 25)])
def test_a_blank_wall_has_no_face(settings, size):
    assert find_faces(Image.new("RGB", size, "beige"), settings) == []


@pytest.fixture
def facenet(monkeypatch):
    """Its own weights are in torch's first format, which torch 2.16 loads only when told to trust it."""
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    return facenet_pytorch


@pytest.mark.parametrize("angle", [-20, 0, 15])
def test_the_cascade_agrees_with_facenet_pytorchs_own(facenet, angle):
    frame = Image.new("RGB", (480, 300), "grey")
    frame.paste(portrait().rotate(angle))
    frame.paste(portrait().resize((120, 120)), (330, 150))
    expected = facenet.MTCNN(min_face_size=24).detect(frame)[0].astype(float)
    np.testing.assert_allclose(find_faces(frame, CropSettings(detector="mtcnn")), expected, atol=6)


def test_the_weights_are_read_as_torch_reads_them(facenet):
    for name, tensor in facenet.RNet().state_dict().items():
        np.testing.assert_array_equal(mtcnn_networks._weights("rnet")[name], tensor)


@pytest.mark.parametrize("exposure", [lambda level: level // 12, lambda level: min(255, 120 + level * 0.7)])
def test_a_badly_exposed_face_is_found(exposure):
    (box,) = find_faces(portrait().point(exposure), CropSettings())
    assert np.abs(np.array(box) - FACE).max() < 12


def test_a_headless_astronaut_has_no_face_however_she_is_turned():
    from skimage.data import astronaut

    pixels = astronaut().copy()
    pixels[10:215, 140:320] = 170, 160, 150
    for picture in (Image.fromarray(pixels), ImageOps.mirror(Image.fromarray(pixels))):
        for angle in range(0, 360, 15):
            assert find_faces(picture.rotate(angle, Image.Resampling.BILINEAR), CropSettings()) == []
