import base64
import io
import os
import struct
import subprocess
import sys

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, ImageEnhance

from fas import FasError
from fas.media.folders import media_files
from fas.media.opening import is_clip, open_media
from fas.media.stills import Still, as_rgb, read_image
from tests.media.samples import HLG, PQ, encode, gap, in_hdr, in_p3, numbered, saved, srgb_light, with_chunk, write_bomb
from tests.support import portrait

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


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["png", "tiff", "jpg", "webp"])
def test_every_exif_orientation_comes_out_upright(tmp_path, orientation, suffix):
    upright, exif = portrait().resize((60, 40)), Image.Exif()
    exif[0x0112] = orientation
    turned = upright.transpose(STORED[orientation]) if orientation > 1 else upright
    exact = {"jpg": {"quality": 100, "subsampling": 0}, "webp": {"lossless": True}}
    turned.save(tmp_path / f"a.{suffix}", exif=exif, **exact.get(suffix, {}))
    assert open_media(tmp_path / f"a.{suffix}").size == upright.size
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
        stored = Image.fromarray(np.asarray(plain)[..., 0].astype(np.uint16) * 257)
    else:
        stored = portrait().quantize(200) if mode == "P" else plain.convert(mode)
    stored.save(tmp_path / f"a.{suffix}")
    assert gap(read_image(tmp_path / f"a.{suffix}"), plain) == 0


@pytest.mark.parametrize("exif", [b"Exif\0\0II*\0", b"Exif\0\0garbage!"])
def test_a_damaged_exif_block_costs_no_picture(tmp_path, exif):
    portrait().save(tmp_path / "a.png", exif=exif)
    assert gap(read_image(tmp_path / "a.png"), portrait()) == 0


def test_a_bad_image_is_named(tmp_path):
    portrait().save(path := tmp_path / "cut.jpg")
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(FasError, match=r"cut\.jpg.*truncated"):
        read_image(path)
    with pytest.raises(FasError, match="exceeds limit"):
        read_image(write_bomb(tmp_path / "huge.png"))


def shown(content):
    return open_media(content).picture()


def heic(image, **options):
    file = io.BytesIO()
    source = pillow_heif.from_pillow(image) if isinstance(image, Image.Image) else image
    source.save(file, quality=95, chroma=444, enc_params={"preset": "ultrafast"}, **options)
    return file.getvalue()


def p3_profile():
    """littleCMS's sRGB profile with Display P3's colorants, which are stated for D50."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    colorants = {
        b"rXYZ": (0.5151, 0.2412, -0.0011),
        b"gXYZ": (0.292, 0.6922, 0.0419),
        b"bXYZ": (0.1571, 0.0666, 0.7841),
    }
    for tag, xyz in colorants.items():
        (start,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, start + 8, *(round(value * 65536) for value in xyz))
    return bytes(profile)


@pytest.mark.parametrize("orientation", [1, 2, 3, 5, 6, 8])
def test_heic_and_avif_are_turned_exactly_once(orientation):
    upright = portrait().resize((96, 64))
    stored = upright.transpose(STORED[orientation]) if orientation > 1 else upright
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert gap(shown(heic(stored, exif=exif.tobytes())), upright) < 3
    assert gap(shown(saved(stored, "AVIF", exif=exif, quality=95, speed=10, subsampling="4:4:4")), upright) < 3


@pytest.mark.parametrize("kind", ["AVIF", "HEIF"])
def test_only_a_stills_clean_aperture_is_seen(kind):
    """No encoder here writes one, so it takes the place of a profile of the same length."""
    scene = portrait().resize((96, 64))
    filler = b"x" * 28
    if kind == "AVIF":
        content = saved(scene, kind, icc_profile=filler, quality=95, speed=10, subsampling="4:4:4")
    else:
        content = heic(scene, icc_profile=filler)
    aperture = struct.pack(">4s8i", b"clap", 48, 1, 32, 1, 8, 1, 0, 1)  # 48 x 32, and 8 right of the middle
    content = bytearray(content.replace(b"colrprof" + filler, aperture))
    count = content.index(b"ipma") + 14
    for place in range(count + 1, count + 1 + content[count]):
        content[place] |= 0x80  # marks a property as essential, as an aperture must be
    assert gap(shown(content), scene.crop((32, 16, 80, 48))) < 3


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_an_srgb_picture_keeps_its_exact_bytes(kind):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    expected = Image.open(io.BytesIO(saved(portrait(), kind)))
    for stated in (None, profile, profile[:200], b"no profile"):
        assert gap(shown(saved(portrait(), kind, icc_profile=stated)), expected) == 0


def test_display_p3_is_converted_however_it_is_stated():
    scene = ImageEnhance.Color(portrait().resize((64, 64))).enhance(2.5)
    wide = in_p3(scene)
    chromaticities = struct.pack(">8I", 31270, 32900, 68000, 32000, 26500, 69000, 15000, 6000)
    with_gamma = with_chunk(saved(wide, "PNG"), b"gAMA", struct.pack(">I", 45455))
    assert gap(wide, scene) > 2
    assert gap(shown(saved(wide, "PNG", icc_profile=p3_profile())), scene) < 0.5
    assert gap(shown(with_chunk(saved(wide, "PNG"), b"cICP", bytes([12, 13, 0, 1]))), scene) < 0.5
    assert gap(shown(with_chunk(with_gamma, b"cHRM", chromaticities)), scene) < 0.5
    assert gap(shown(saved(wide, "JPEG", icc_profile=p3_profile(), quality=100, subsampling=0)), scene) < 1
    assert gap(shown(heic(wide, icc_profile=p3_profile())), scene) < 1.3
    assert gap(shown(heic(wide, color_primaries=12, transfer_characteristics=13)), scene) < 1.3


def test_a_callers_image_is_untouched_and_converted_once():
    exif = Image.Exif()
    exif[0x0112] = 6
    image = Image.open(io.BytesIO(saved(in_p3(portrait()), "PNG", icc_profile=p3_profile(), exif=exif)))
    once = as_rgb(image)
    assert gap(as_rgb(once), once) == gap(as_rgb(image), once) == 0
    assert gap(shown(saved(once, "PNG")), once) == 0


def test_a_pngs_gamma_is_honoured():
    linear = Image.new("RGB", (4, 4), (55, 55, 55))  # 21.6% of white, which sRGB writes as 128
    content = with_chunk(saved(linear, "PNG"), b"gAMA", struct.pack(">I", 100_000))
    assert shown(content).getpixel((0, 0)) == (128, 128, 128)


@pytest.mark.parametrize("transfer", [PQ, HLG])
def test_an_hdr_still_looks_like_an_ordinary_one(transfer):
    scene = portrait().resize((64, 64))
    signal = in_hdr(srgb_light(scene), transfer)
    coarse = Image.fromarray((255 * signal).round().astype(np.uint8))
    fine = pillow_heif.from_bytes("RGB;16", scene.size, (65535 * signal).round().astype("<u2").tobytes())
    avif = saved(coarse, "AVIF", quality=100, speed=10, subsampling="4:4:4")
    assert gap(shown(with_chunk(saved(coarse, "PNG"), b"cICP", bytes([9, transfer, 0, 1]))), scene) < 1.5
    assert gap(shown(heic(fine, color_primaries=9, transfer_characteristics=transfer)), scene) < 3
    assert gap(shown(avif.replace(b"nclx\0\x01\0\x0d", b"nclx\0\x09\0" + bytes([transfer]))), scene) < 3


@pytest.mark.parametrize(("mode", "kind"), [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "WEBP"), ("RGBA", "GIF")])
def test_what_lies_under_transparency_stays_hidden(mode, kind):
    image = portrait().convert(mode)
    image.putalpha(0)
    assert shown(saved(image, kind, exact=True)).getextrema() == ((255, 255),) * 3


def test_a_slightly_damaged_still_shows_what_a_viewer_shows():
    scene = portrait().rotate(180)  # with detail in its last rows
    jpeg = saved(scene, "JPEG")
    progressive = saved(scene, "JPEG", progressive=True)
    png = saved(scene, "PNG")
    top = (0, 0, 256, 220)
    assert gap(shown(jpeg[:-2]), shown(jpeg)) == gap(shown(jpeg + b"trailer"), shown(jpeg)) == 0
    assert gap(shown(jpeg[:-200]).crop(top), shown(jpeg).crop(top)) == 0
    assert gap(shown(progressive[:-200]), shown(progressive)) < 0.5
    assert gap(shown(png[:-12]), scene) == gap(shown(png[:-2000]).crop(top), scene.crop(top)) == 0
    assert gap(shown(with_chunk(png, b"tEXt", b"a\0good").replace(b"good", b"evil")), scene) == 0
    for content in (jpeg[: len(jpeg) // 2], progressive[:1000], png[: len(png) // 2]):
        with pytest.raises(FasError, match="truncated"):
            shown(content)


@pytest.mark.parametrize(("least_side", "size"), [(None, (600, 801)), (301, (600, 801)), (150, (150, 201))])
def test_a_jpeg_is_decoded_no_larger_than_asked(least_side, size):
    upright = portrait().resize((600, 801))
    exif = Image.Exif()
    exif[0x0112] = 6
    still = open_media(saved(upright.transpose(STORED[6]), "JPEG", exif=exif))
    assert still.size == (600, 801)
    assert still.picture(least_side).size == size
    assert gap(still.picture(least_side), upright.resize(size)) < 5


def test_every_form_of_an_upload_gives_the_same_picture(tmp_path):
    content = saved(portrait().resize((32, 32)), "PNG")
    expected = Image.open(io.BytesIO(content))
    (tmp_path / "photo.mp4").write_bytes(content)
    just_written = io.BytesIO()
    just_written.write(content)
    reading, writing = os.pipe()
    os.write(writing, content)
    os.close(writing)
    with os.fdopen(reading, "rb") as pipe:
        forms = [content, bytearray(content), memoryview(content), just_written, pipe, tmp_path / "photo.mp4"]
        for source in [*forms, expected, np.asarray(expected)]:
            assert gap(shown(source), expected) == 0
    assert gap(open_media(np.asarray(expected)[..., ::-1], bgr=True).picture(), expected) == 0


def test_a_bad_input_gives_a_short_error_without_the_picture(tmp_path):
    jpeg = saved(portrait(), "JPEG")
    text = base64.b64encode(jpeg).decode()
    closed = io.BytesIO(jpeg)
    closed.close()
    preview = saved(portrait(), "TIFF", tiffinfo={254: 1})
    for source, words in [
        (None, "not NoneType"),
        ([jpeg], "not list"),
        (b"", "empty"),
        (text, "names no file"),
        ("data:image/jpeg;base64," + text[:60], "names no file"),
        (text.encode(), "no image or video"),
        (io.StringIO(text), "binary mode"),
        (closed, "closed"),
        (tmp_path, "folder"),
        (tmp_path / "absent.jpg", "absent.jpg: No such file"),
        (Image.open(io.BytesIO(jpeg[:3000])), "truncated"),
        (Image.new("RGB", (0, 0)), "no pixels"),
        (Image.new("F", (4, 4)), "floating-point"),
        (np.zeros((4, 4, 3)), "uint8"),
        (jpeg[:100], "(?i)truncated"),
        (heic(portrait().resize((64, 64)))[:-300], "cannot read the upload"),
        (preview, "raw file"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n", "no image or video"),
    ]:
        with pytest.raises(FasError, match=words) as caught:
            shown(source)
        assert len(str(caught.value)) < 300
        assert text[:12] not in str(caught.value)


@pytest.mark.filterwarnings("ignore")  # Pillow's, on damaged tags
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "GIF", "WEBP", "TIFF", "BMP", "AVIF", "HEIF"])
def test_random_damage_gives_a_picture_or_our_error(kind):
    image = portrait().resize((32, 32))
    content = np.frombuffer(heic(image) if kind == "HEIF" else saved(image, kind), np.uint8)
    random = np.random.default_rng(0)
    refused = 0
    for trial in range(20):
        spoiled = content[: random.integers(1, len(content))].copy() if trial % 2 else content.copy()
        spoiled[random.integers(0, min(400, len(spoiled)))] ^= 1 << random.integers(8)
        try:
            media = open_media(spoiled.tobytes())
            assert (media.picture() if isinstance(media, Still) else next(media.every()).picture).mode == "RGB"
        except FasError:
            refused += 1
    assert 0 < refused < 20


def test_a_folder_is_walked_by_content(tmp_path):
    (tmp_path / "upload-1").write_bytes(saved(portrait(), "JPEG"))
    (tmp_path / "broken.jpg").write_text("reported, not overlooked")
    (tmp_path / "notes.txt").write_text("BMW free to use")
    encode(tmp_path / "a.mp4", numbered(2)).rename(tmp_path / "clip.bin")
    names = list(media_files(tmp_path))
    assert names == ["broken.jpg", "clip.bin", "upload-1"]
    assert [is_clip(tmp_path / name) for name in names] == [False, True, False]


def test_a_jpeg_loads_no_other_decoder(tmp_path):
    portrait().save(tmp_path / "a.jpg")
    program = (
        "import sys; from fas.media.opening import open_media; open_media(sys.argv[1]).picture();"
        "print(*{'av', 'h5py', 'pillow_heif', 'torch', 'PIL.ImageCms'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path / "a.jpg"], text=True).split() == []
