import contextlib
import struct
import threading
import zlib
from types import SimpleNamespace

import av
import numpy as np
import pytest
from PIL import Image

from fas import FasError
from fas.faces.crops import find_faces, given_box
from fas.media import camera, video
from fas.media.stills import read_image
from fas.settings.crop import CropSettings
from tests.support import portrait, write_clip

T = Image.Transpose
STORED = {
    2: T.FLIP_LEFT_RIGHT,
    3: T.ROTATE_180,
    4: T.FLIP_TOP_BOTTOM,
    5: T.TRANSPOSE,
    6: T.ROTATE_90,
    7: T.TRANSVERSE,
    8: T.ROTATE_270,
}


def gap(first, second):
    return np.abs(np.asarray(first, float) - np.asarray(second, float)).mean()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["png", "tiff", "jpg"])
def test_every_exif_orientation_comes_out_upright(tmp_path, orientation, suffix):
    upright, exif = portrait().resize((60, 40)), Image.Exif()
    exif[0x0112] = orientation
    turned = upright.transpose(STORED[orientation]) if orientation > 1 else upright
    turned.save(tmp_path / f"a.{suffix}", exif=exif, **{"quality": 100, "subsampling": 0} if suffix == "jpg" else {})
    assert gap(read_image(tmp_path / f"a.{suffix}"), upright) <= (1 if suffix == "jpg" else 0)


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        ("L", "png"),
        ("LA", "png"),
        ("P", "png"),
        ("RGBA", "png"),
        ("CMYK", "tiff"),
        ("I;16", "png"),
        ("I;16", "tiff"),
        ("I;16", "pgm"),
    ],
)
def test_every_mode_reads_like_plain_rgb(tmp_path, mode, suffix):
    plain = (
        portrait().quantize(200).convert("RGB")
        if mode in ("P", "RGBA", "CMYK")
        else portrait().convert("L").convert("RGB")
    )
    if mode == "I;16":
        saved = Image.fromarray(np.asarray(plain)[..., 0].astype(np.uint16) * 257)
    else:
        saved = portrait().quantize(200) if mode == "P" else plain.convert(mode)
    saved.save(tmp_path / f"a.{suffix}")
    assert gap(read_image(tmp_path / f"a.{suffix}"), plain) == 0


@pytest.mark.parametrize("exif", [b"Exif\0\0II*\0", b"Exif\0\0garbage!"])
def test_a_damaged_exif_block_costs_no_picture(tmp_path, exif):
    portrait().save(tmp_path / "a.png", exif=exif)
    assert gap(read_image(tmp_path / "a.png"), portrait()) == 0


def write_bomb(path):
    """A PNG whose header claims 60,000 pixels a side."""
    portrait().save(path)
    content = bytearray(path.read_bytes())
    content[16:24] = struct.pack(">II", 60_000, 60_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)
    return path


def test_a_bad_image_is_named(tmp_path):
    portrait().save(path := tmp_path / "cut.jpg")
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(FasError, match=r"cut\.jpg.*truncated"):
        read_image(path)
    with pytest.raises(FasError, match="exceeds limit"):
        read_image(write_bomb(tmp_path / "huge.png"))


def numbered(count):
    """Each frame shows its number as eight black or white bars, over noise."""
    noise = np.random.default_rng(0).integers(0, 40, (count, 48, 64, 3))
    bars = np.unpackbits(np.arange(count, dtype=np.uint8)[:, None], 1).repeat(8, 1)[:, None, :, None] * 200
    return [Image.fromarray(frame.astype(np.uint8)) for frame in noise + bars]


def kept(path, count):
    """The frames' stated numbers, and the numbers that they show."""
    items = list(video.spaced_frames(str(path), count))
    items = items[max((i + 1 for i, item in enumerate(items) if item is None), default=0) :]
    shown = [int(np.packbits(np.asarray(image)[:, 4::8].mean((0, 2)) > 120)[0]) for _, image in items]
    return [number for number, _ in items], shown


@pytest.mark.parametrize(
    ("name", "count", "options"), [("a:b.mp4", 40, {"bf": "3"}), ("a.avi", 40, {}), ("a.mkv", 40, {}), ("a.mov", 3, {})]
)
def test_frames_are_the_ones_they_claim_to_be(tmp_path, name, count, options):
    numbers, shown = kept(write_clip(tmp_path / name, numbered(count), **options), 4)
    assert numbers == shown == ([5, 15, 25, 35] if count == 40 else [0, 1, 2])


@pytest.mark.parametrize("suffix", ["avi", "mp4", "mkv"])
def test_tags_that_are_not_utf8_cost_no_frame(tmp_path, suffix):
    path = write_clip(tmp_path / f"a.{suffix}", numbered(3))
    content = path.read_bytes()
    assert b"Lavf" in content
    path.write_bytes(content.replace(b"Lavf", "Café".encode("latin-1")))
    assert kept(path, 3) == ([0, 1, 2], [0, 1, 2])


def test_a_truncated_clip_is_counted_by_decoding(tmp_path):
    path = write_clip(tmp_path / "a.mp4", numbered(60), bf="0")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    decoded = sum(1 for _ in video.all_frames(str(path)))
    numbers, shown = kept(path, 4)
    assert 20 < decoded < 35
    assert numbers == shown == video.evenly_spaced(decoded, 4)
    assert {sum(1 for _ in video.pictures(str(path), threads)) for threads in (1, 4)} == {decoded}


def test_a_clip_trimmed_between_key_frames_is_counted_by_decoding(tmp_path):
    with (
        av.open(write_clip(tmp_path / "a.mkv", numbered(60), bf="0", g="20", sc_threshold="0")) as whole,
        av.open(tmp_path / "b.mkv", "w") as part,
    ):
        stream = part.add_stream_from_template(whole.streams.video[0])
        for packet in list(whole.demux())[7:-1]:
            packet.stream = stream
            part.mux(packet)
    assert kept(tmp_path / "b.mkv", 4) == ([5, 15, 25, 35], [25, 35, 45, 55])


@pytest.mark.parametrize("rotation", [90, 180, 270])
def test_a_rotation_tag_is_applied_exactly_once(tmp_path, rotation):
    upright = portrait().resize((96, 64))
    path = write_clip(tmp_path / "a.mp4", [upright.rotate(-rotation, expand=True)] * 2, rotation)
    cv2 = pytest.importorskip("cv2")  # which turns frames by itself, as a player does
    assert gap(cv2.VideoCapture(str(path)).read()[1][..., ::-1], upright) < 6
    assert gap(next(video.all_frames(str(path)))[1], upright) < 6


@pytest.mark.parametrize("rotation", [0, 90, 180, 270])
def test_a_mirroring_tag_and_wide_pixels_are_applied(tmp_path, rotation):
    shown = portrait().resize((96, 64))
    stored = shown.transpose(T.FLIP_LEFT_RIGHT).rotate(-rotation, expand=True)
    squeezed = stored.resize((stored.width // 2, stored.height))
    path = write_clip(tmp_path / "a.mp4", [squeezed] * 2, rotation, mirrored=True, pixel_shape=2)
    assert gap(next(video.all_frames(str(path)))[1], shown) < 8


def test_a_slow_reader_gets_no_stale_frame_of_a_camera(monkeypatch):
    filmed, unplugged, gone = threading.Event(), threading.Event(), threading.Event()

    def pictures(*_, **__):
        yield from (lambda name=name: name for name in ("first", "stale", "staler"))
        filmed.set()
        while not unplugged.wait(0.001):
            yield lambda: "fresh"
        yield lambda: "stale"
        gone.set()
        raise FasError("unplugged")

    monkeypatch.setattr(camera, "pictures", pictures)
    feed = camera.fresh_frames("/dev/video0")
    assert next(feed) == "first"
    assert filmed.wait(30)
    assert next(feed) == "fresh"
    unplugged.set()
    assert gone.wait(30)
    with pytest.raises(FasError, match="unplugged"):
        next(feed)


def test_a_clip_without_one_whole_frame_is_an_error(tmp_path):
    path = write_clip(tmp_path / "a.mp4", numbered(3))
    path.write_bytes((content := path.read_bytes())[: content.index(b"mdat") + 40])
    for frames in (video.all_frames(str(path)), video.spaced_frames(str(path), 2)):
        with pytest.raises(FasError, match="cannot read"):
            list(frames)


def test_an_empty_packet_does_not_end_the_stream(tmp_path, monkeypatch):
    path, opened = str(write_clip(tmp_path / "a.avi", numbered(6))), video._opened

    @contextlib.contextmanager
    def spoiled(*arguments):
        with opened(*arguments) as (container, stream):
            packets = list(container.demux(stream))
            yield SimpleNamespace(demux=lambda _: [*packets[:3], packets[-1], *packets[3:]]), stream

    monkeypatch.setattr(video, "_opened", spoiled)
    assert len(list(video.all_frames(path))) == 6


def test_a_bad_or_oversized_video_is_named(tmp_path, monkeypatch):
    (tmp_path / "a.mp4").write_text("not a video")
    with pytest.raises(FasError, match=r"cannot read .*a\.mp4"):
        kept(tmp_path / "a.mp4", 2)
    monkeypatch.setattr(video, "MAX_FRAMES", 5)
    for name in ("b.mp4", "b.mkv"):  # only the first states its length
        with pytest.raises(FasError, match="past the limit"):
            kept(write_clip(tmp_path / name, numbered(6)), 2)
        with pytest.raises(FasError, match="past the limit"):
            list(video.all_frames(str(tmp_path / name)))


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
