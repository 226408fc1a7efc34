"""Writes frames as a video that a player shows with their colours, sizes and times."""

import itertools
from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, VideoReformatter
from PIL import Image, ImageOps

from fas.errors import FasError
from fas.media.clips import USUAL_DURATION, Frame
from fas.threads import cpu_count

_TICKS = 90_000  # in a second


def write_clip(path: Path, frames: Iterable[Frame]) -> None:
    """H.264 in MP4, at the first frame's size. Others are fitted into that, as in a player's window."""
    frames = iter(frames)
    first = next(frames, None)
    if first is None:
        raise FasError(f"cannot write {path}: there are no frames")
    reformatter = VideoReformatter()
    durations: dict[int, int] = {}  # by time; the encoder does not pass them on
    try:
        with av.open(f"file:{path}", "w", format="mp4", options={"movflags": "faststart"}) as container:
            stream = _add_stream(container, first)

            def encode(planes: av.VideoFrame | None) -> None:
                for packet in stream.encode(planes):
                    packet.duration = durations.pop(packet.pts)
                    container.mux(packet)

            tick = -1
            for frame in itertools.chain([first], frames):
                tick = max(tick + 1, round((frame.time - first.time) * _TICKS))
                durations[tick] = round((frame.duration or USUAL_DURATION) * _TICKS)
                planes = _planes(frame.picture, first.picture.size, reformatter)
                planes.pts = tick
                planes.time_base = Fraction(1, _TICKS)
                encode(planes)
            encode(None)
    except av.FFmpegError as error:
        raise FasError(f"cannot write {path}: {error.strerror}") from error


def _add_stream(container: Any, first: Frame) -> Any:
    rate = Fraction(1 / max(first.duration or USUAL_DURATION, 0.001)).limit_denominator(1001) or 1
    # Without reordered frames, a packet's duration is its frame's.
    stream = container.add_stream("libx264", rate, options={"preset": "veryfast", "bf": "0"})
    encoder = stream.cctx
    encoder.width, encoder.height = (side + side % 2 for side in first.picture.size)
    encoder.time_base = stream.time_base = Fraction(1, _TICKS)
    encoder.thread_count = cpu_count()
    encoder.colorspace = Colorspace.ITU709
    encoder.color_range = ColorRange.MPEG
    encoder.color_primaries = ColorPrimaries.BT709
    encoder.color_trc = ColorTrc.BT709
    return stream


def _planes(picture: Image.Image, size: tuple[int, int], reformatter: VideoReformatter) -> av.VideoFrame:
    pixels = np.asarray(picture if picture.size == size else ImageOps.pad(picture, size))
    # H.264 wants even sides. Repeating an edge leaves every other pixel in its place.
    pixels = np.pad(pixels, [(0, size[1] % 2), (0, size[0] % 2), (0, 0)], "edge")
    return reformatter.reformat(
        av.VideoFrame.from_ndarray(pixels, format="rgb24"),
        format="yuv420p",
        dst_colorspace=Colorspace.ITU709,
        dst_color_range=ColorRange.MPEG,
        threads=1,
    )
