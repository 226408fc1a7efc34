"""Tells a file's format by its first bytes."""

import re
from contextlib import suppress
from pathlib import Path

HEAD = 512  # bytes

# But for HEIF, these are Pillow's names. It has more, and some of those would run other programs.
_STILLS = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG",
    "GIF": rb"GIF8[79]a",
    "WEBP": rb"RIFF....WEBP",
    "BMP": rb"BM.{12}[\x0c-\x7c]\0\0\0",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "PPM": rb"P[1-6f]\s+[\d#]",
    "JPEG2000": rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51",
    "QOI": rb"qoif",
    "AVIF": rb"....ftyp(avi[fs]|m[is]f1(....){1,6}avi[fs])",
    "HEIF": rb"....ftyp(hei[cxms]|mif[12])",
}
# FFmpeg's demuxers for files that hold their own frames. Playlists and the like, which name other files, are left out.
_VIDEOS = {
    "mov": rb"....(ftyp(?!M4[ABP] )|moov)|\0...(mdat|wide|free|skip)",
    "matroska": rb"\x1a\x45\xdf\xa3",
    "avi": rb"RIFF....AVI ",
    "asf": rb"\x30\x26\xb2\x75",
    "flv": rb"FLV\x01",
    "mpeg": rb"\0\0\x01\xba",
    "mpegts": rb"G[\0-\x1f\x40-\x5f].{186}G.{187}G|....G.{191}G.{191}G",
    "mpegvideo": rb"\0\0\x01\xb3",
    "m4v": rb"\0\0\x01\xb0",
    "h264": rb"\0\0\0\x01[\x09\x27\x47\x67]",
    "hevc": rb"\0\0\0\x01[\x40\x46]\x01",
    "ogg": rb"OggS.*theora",
    "mxf": rb"\x06\x0e\x2b\x34",
    "dv": rb"\x1f\x07\0[\x3f\xbf]",
    "ivf": rb"DKIF",
    "yuv4mpegpipe": rb"YUV4MPEG2",
}
_OTHERS = {"HDF5": rb"\x89HDF\r\n", "JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL "}

STILL_FORMATS = tuple(_STILLS)
VIDEO_FORMATS = tuple(_VIDEOS)

_SIGNATURES = {name: re.compile(pattern, re.DOTALL) for name, pattern in (_STILLS | _VIDEOS | _OTHERS).items()}


def format_of(head: bytes) -> str | None:
    return next((name for name, signature in _SIGNATURES.items() if signature.match(head)), None)


def format_at(path: Path) -> str | None:
    """None also for a file that cannot be read, and for a pipe, which reading would empty."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb", buffering=0) as file:
                return format_of(file.read(HEAD))
    return None
