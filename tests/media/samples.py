"""Pictures and clips whose right reading is known."""

import io
import struct
import zlib
from fractions import Fraction

import av
import numpy as np
from PIL import Image

from fas.media.opening import open_media

# Linear sRGB to other primaries, from BT.2087 and CSS Color 4.
TO_2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
TO_P3 = np.array([[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]])
PQ, HLG = 16, 18


def gap(first, second):
    return np.abs(np.asarray(first, float) - np.asarray(second, float)).mean()


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def first_picture(source):
    return next(open_media(source).every()).picture


def srgb_light(image):
    signal = np.asarray(image) / 255
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def in_p3(image):
    light = srgb_light(image) @ TO_P3.T
    signal = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return Image.fromarray((255 * signal).round().astype(np.uint8))


def in_hdr(light, transfer):
    """BT.2100's signal, from 0 to 1, with white at 203 cd/m2."""
    nits = 203 * light @ TO_2020.T
    if transfer == PQ:
        power = (nits / 1e4) ** (2610 / 16384)
        return ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)
    luminance = np.maximum(nits @ [0.2627, 0.678, 0.0593] / 1000, 1e-9)
    scene = nits / 1000 * luminance[..., None] ** (-1 / 6)
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), 0.178833 * np.log(abs(12 * scene - 0.284669)) + 0.559911)


def png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def with_chunk(png, kind, data):
    return png[:33] + png_chunk(kind, data) + png[33:]


def write_bomb(path):
    """A PNG whose header claims 60,000 pixels a side."""
    png = saved(Image.new("RGB", (8, 8)), "PNG")
    path.write_bytes(png[:8] + png_chunk(b"IHDR", struct.pack(">II", 60_000, 60_000) + png[24:29]) + png[33:])
    return path


def numbered(count):
    """Each frame shows its number as eight black or white bars, over noise."""
    noise = np.random.default_rng(0).integers(0, 40, (count, 48, 64, 3))
    bars = np.unpackbits(np.arange(count, dtype=np.uint8)[:, None], 1).repeat(8, 1)[:, None, :, None] * 200
    return [Image.fromarray(frame.astype(np.uint8)) for frame in noise + bars]


def number_shown(picture):
    return int(np.packbits(np.asarray(picture)[:, 4::8].mean((0, 2)) > 120)[0])


def encode(path, frames, codec="libx264", *, times=None, options=None, muxing=None, **settings):
    """`frames` are PIL's or PyAV's, `times` are in 25ths of a second, and `settings` are the encoder's attributes."""
    with av.open(f"file:{path}", "w", options=muxing or {}) as container:
        quiet = {"x265-params": "log-level=none"} if codec == "libx265" else {}
        stream = container.add_stream(codec, 25, options=quiet | (options or {}))
        settings = {"width": frames[0].width, "height": frames[0].height, "thread_count": 1} | settings
        for name, value in settings.items():
            setattr(stream.cctx, name, value)
        for frame, time in zip(frames, times or range(len(frames)), strict=True):
            planes = av.VideoFrame.from_image(frame) if isinstance(frame, Image.Image) else frame
            planes.pts = time
            planes.time_base = Fraction(1, 25)
            container.mux(stream.encode(planes))
        container.mux(stream.encode())
    return path
