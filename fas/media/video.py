"""Frames of videos and cameras, as a player shows them. A frame's number is its place in decoding order."""

import itertools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from fas.errors import FasError, requiring_extra

MAX_PIXELS = 8192 * 4320
MAX_FRAMES = 1_000_000

Frames = Iterator[tuple[int, Image.Image]]


def evenly_spaced(total: int, count: int) -> list[int]:
    """The middles of `count` equal parts; every frame of a shorter clip."""
    count = min(total, count)
    return [(2 * part + 1) * total // (2 * count) for part in range(count)]


def _is_hdf5(source: str) -> bool:
    return source.lower().endswith(".hdf5")


def _require_within_limits(source: str, pixels: int, frames: int) -> None:
    if pixels > MAX_PIXELS or frames > MAX_FRAMES:
        raise FasError(f"{source} is past the limit of 8192 x 4320 pixels or {MAX_FRAMES:,} frames")


@contextmanager
def _opened(source: str, camera: bool = False) -> Iterator[tuple[Any, Any]]:
    import av

    try:
        # "file:" keeps a name with a colon from being taken for a network address.
        with av.open(source, format="v4l2") if camera else av.open(f"file:{source}") as container:
            if not container.streams.video or container.streams.video[0].cctx is None:
                raise FasError(f"cannot read {source}: it has no video stream that FFmpeg decodes")
            stream = container.streams.video[0]
            width = round(stream.cctx.width * max(1, _pixel_shape(stream)))
            _require_within_limits(source, width * stream.cctx.height, stream.frames)
            yield container, stream
    except av.FFmpegError as error:
        raise FasError(f"cannot read {source}: {error.strerror}") from error


def _whole_packets(container: Any, stream: Any) -> Iterator[Any]:
    """A camera's spoiled buffer comes as an empty packet, which a decoder would take for the end."""
    return (packet for packet in container.demux(stream) if packet.size and not packet.is_corrupt)


def pictures(source: str, threads: int = 0, camera: bool = False) -> Iterator[Callable[[], Image.Image]]:
    """A maker of the picture, for every frame that decodes. A damaged packet is passed over."""
    import av

    with _opened(source, camera) as (container, stream):
        stream.cctx.thread_type, stream.cctx.thread_count, count = "AUTO", threads, 0
        for packet in itertools.chain(_whole_packets(container, stream), [None]):
            with suppress(av.InvalidDataError):
                for frame in stream.decode(packet):
                    count += 1
                    _require_within_limits(source, 0, 0 if camera else count)
                    yield partial(_as_shown, frame, _pixel_shape(stream))
    if not count:
        raise FasError(f"cannot read {source}: no frame decodes")


def _pixel_shape(stream: Any) -> float:
    return float(stream.sample_aspect_ratio or 1)


def _as_shown(frame: Any, pixel_shape: float) -> Image.Image:
    """PyAV applies no tag. It gives the rotation counterclockwise, as it is once any mirroring is undone."""
    from av.video.reformatter import VideoReformatter

    # Not the frame's own: that one is shared and threaded, and would wait forever in a forked worker.
    pixels = VideoReformatter().reformat(frame, round(frame.width * pixel_shape), format="rgb24", threads=1)
    image = Image.fromarray(pixels.to_ndarray())
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return image
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
    image = ImageOps.flip(image) if a * d < b * c else image
    return image.rotate(round(frame.rotation / 90) * 90, expand=True)


def all_frames(source: str) -> Frames:
    if _is_hdf5(source):
        return _hdf5_frames(source, MAX_FRAMES)
    return enumerate(picture() for picture in pictures(source))


def spaced_frames(source: str, count: int, threads: int = 0) -> Iterator[tuple[int, Image.Image] | None]:
    """`count` evenly spaced frames. Only those are converted.

    Headers miscount and seeks are inexact, so the spacing rests on the number of packets, and decoding
    checks it. Where fewer frames decode, this yields None, to say "start again", and then the right ones.
    """
    if _is_hdf5(source):
        yield from _hdf5_frames(source, count)
        return
    with _opened(source) as (container, stream):
        total = sum(not packet.is_discard for packet in _whole_packets(container, stream))
    _require_within_limits(source, 0, total)  # not every header states a length
    for _ in range(2):
        wanted, decoded = set(evenly_spaced(total, count)), 0
        for decoded, picture in enumerate(pictures(source, threads), 1):
            if decoded - 1 in wanted:
                yield decoded - 1, picture()
        if decoded == total:
            return
        total = decoded
        yield None


def _hdf5_frames(source: str, count: int) -> Frames:
    """WMCA's RGB files: a group for each frame, holding an `array` with its channels first."""
    with requiring_extra("hdf5", "Reading WMCA"):
        import h5py
    try:
        with h5py.File(source) as file:
            names = [name for name in file if isinstance(file[name], h5py.Group) and "array" in file[name]]
            names.sort(key=lambda name: [int(number) for number in re.findall(r"\d+", name)])
            if not names:
                raise OSError("it holds no frames")
            for index in evenly_spaced(len(names), count):
                array = file[names[index]]["array"]
                if array.ndim != 3 or array.shape[0] != 3 or array.dtype != np.uint8:
                    raise OSError(f"its frames are {array.dtype} {array.shape}, not the RGB release's")
                yield index, Image.fromarray(array[()].transpose(1, 2, 0))
    except OSError as error:
        raise FasError(f"cannot read {source}: {error}") from error


def write_video(path: Path, frames: Iterator[Image.Image], rate: Fraction | int) -> None:
    import av

    with av.open(f"file:{path}", "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate, options={"preset": "veryfast"})
        for number, image in enumerate(frames):
            if not number:  # H.264 wants even sides
                stream.cctx.width, stream.cctx.height = image.width // 2 * 2, image.height // 2 * 2
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.asarray(image), format="rgb24")))
        container.mux(stream.encode())


def frame_rate(source: str) -> Fraction | int:
    if _is_hdf5(source):
        return 25
    with _opened(source) as (_, stream):
        return Fraction(stream.average_rate or 25).limit_denominator(1001)
