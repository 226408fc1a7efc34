"""A decoded video frame as the picture that a player shows. PyAV applies none of its tags but the matrix and range."""

import struct
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import av
from av.filter import Graph
from av.video.reformatter import VideoReformatter
from PIL import Image, ImageOps

from fas.media.clips import require_within_limits
from fas.media.colour import encoding_of, from_encoding, from_profile, on_white, video_light
from fas.media.origins import unreadable
from fas.media.packets import pixel_shape
from fas.media.pictures import cropped


class Renderer:
    """For one stream, and one thread at a time. It outlives the stream's file."""

    def __init__(self, name: str, stream: Any) -> None:
        self._name = name
        self._stretch = pixel_shape(stream)
        self._margins = stream.cctx.coded_side_data.get("frame_cropping")
        # Not a frame's own: that one is shared and threaded, and would wait forever in a forked worker.
        self._reformatter = VideoReformatter()

    def picture(self, frame: Any, before: Any = None, after: Any = None) -> Image.Image:
        """An interlaced frame's neighbours tell what moves in it."""
        require_within_limits(self._name, round(frame.width * max(1, self._stretch)) * frame.height)
        try:
            picture = self._in_rgb(_deinterlaced([before, frame, after]) if frame.interlaced_frame else frame)
        except (av.FFmpegError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            raise unreadable(self._name, f"its {frame.format.name} frames cannot be converted ({reason})") from None
        return _upright(cropped(picture, self._margins, self._stretch), frame)

    def _in_rgb(self, frame: Any) -> Image.Image:
        if encoding := encoding_of(frame.color_primaries, frame.color_trc, video_light):
            picture = from_encoding(self._pixels(frame, "rgb48le"), encoding)
        else:
            picture = Image.fromarray(self._pixels(frame, "rgb24"))
            if (profile := frame.side_data.get("ICC_PROFILE")) is not None:
                picture = from_profile(picture, bytes(profile))
        if any(component.is_alpha for component in frame.format.components):
            picture = on_white(picture, Image.fromarray(self._pixels(frame, "rgba")[..., 3]))
        return picture

    def _pixels(self, frame: Any, layout: str) -> Any:
        width = max(1, round(frame.width * self._stretch))
        return self._reformatter.reformat(frame, width, format=layout, threads=1).to_ndarray()


def _deinterlaced(window: Sequence[Any]) -> Any:
    """The middle frame at the moment of its first field."""
    frame = window[1]
    shape = (frame.width, frame.height, frame.format.name)
    graph = Graph()
    graph.threads = 1
    source = graph.add_buffer(width=frame.width, height=frame.height, format=frame.format, time_base=Fraction(1, 25))
    graph.link_nodes(source, graph.add("bwdif", "mode=send_frame"), graph.add("buffersink")).configure()
    for other in window:
        graph.vpush(other if other is not None and (other.width, other.height, other.format.name) == shape else frame)
    graph.vpull()
    return graph.vpull()


def _upright(picture: Image.Image, frame: Any) -> Image.Image:
    """PyAV gives the rotation counterclockwise, as it is once any mirroring is undone."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return picture
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    if a * d < b * c:
        picture = ImageOps.flip(picture)
    quarter_turn = round(frame.rotation / 90) * 90
    angle = quarter_turn if abs(frame.rotation - quarter_turn) <= 1 else frame.rotation
    return picture.rotate(angle, Image.Resampling.BILINEAR, expand=True)
