"""What Pillow does not do for a PNG: its colour chunks, and mending slight damage."""

import struct
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from fas.media.colour import BT709, Encoding, encoding_of, srgb_light

_SIGNATURE = 8  # bytes
_CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}  # by colour type


def _chunks(content: bytes) -> Iterator[tuple[bytes, bytes, bool]]:
    """Each chunk's kind, its data, and whether its checksum holds."""
    start = _SIGNATURE
    while start + 8 <= len(content):
        length, kind = struct.unpack_from(">I4s", content, start)
        end = start + 8 + length
        data = content[start + 8 : end]
        yield kind, data, content[end : end + 4] == _checksum(kind, data)
        start = end + 4


def _checksum(kind: bytes, data: bytes) -> bytes:
    return zlib.crc32(kind + data).to_bytes(4)


def stated_encoding(head: bytes) -> Encoding | None:
    """That of the cICP chunk, which outranks a profile."""
    if b"cICP" in head:
        for kind, data, intact in _chunks(head):
            if kind == b"cICP" and intact:
                return encoding_of(data[0], data[1])
    return None


def gamma_encoding(info: dict[Any, Any]) -> Encoding | None:
    """That of the gAMA and cHRM chunks. Many programs write sRGB there as a gamma of 2.2."""
    gamma = info.get("gamma")
    if not gamma or "srgb" in info:
        return None
    primaries = info.get("chromaticity", BT709)
    if len(primaries) != len(BT709) or min(primaries) <= 0 or np.allclose(primaries, BT709, atol=0.005):
        primaries = BT709
    if abs(gamma - 1 / 2.2) > 0.01:
        return Encoding(primaries, lambda signal: signal ** (1 / gamma))
    return None if primaries == BT709 else Encoding(primaries, srgb_light)


def mended(content: bytes, most_lost: float, most_pixels: int) -> bytes | None:
    """Without damaged optional chunks, and with its last rows blank if they are lost. None if more is wrong."""
    kept = []
    compressed = bytearray()
    for kind, data, intact in _chunks(content):
        if kind == b"IDAT":
            compressed += data
        elif kind == b"acTL":  # the first frame must not pass for the whole of an animation
            return None
        elif intact and kind in (b"IHDR", b"PLTE", b"tRNS", b"iCCP", b"cICP", b"sRGB", b"gAMA", b"cHRM", b"eXIf"):
            kept.append((kind, data))
    if not kept or kept[0][0] != b"IHDR":
        return None
    width, height, depth, colour_type, _, _, interlaced = struct.unpack(">IIBBBBB", kept[0][1])
    if not 0 < width * height <= most_pixels or colour_type not in _CHANNELS or depth > 16:
        return None
    row = 1 + (width * depth * _CHANNELS[colour_type] + 7) // 8
    size = (row + 4 * bool(interlaced)) * height + 16  # at least: each of the seven passes starts its rows anew
    rows = zlib.decompressobj(-zlib.MAX_WBITS).decompress(compressed[2:], size)  # raw, so with no checksum
    if len(rows) < (1 - most_lost) * row * height:
        return None
    kept += [(b"IDAT", zlib.compress(rows.ljust(size, b"\0"), 0)), (b"IEND", b"")]
    chunks = (len(data).to_bytes(4) + kind + data + _checksum(kind, data) for kind, data in kept)
    return content[:_SIGNATURE] + b"".join(chunks)
