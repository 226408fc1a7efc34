"""Decodes a few frames of a video without the rest: from the key frame before each, and only what they refer to."""

from collections.abc import Iterator
from typing import Any

import av

from fas.media.clips import RetractedError
from fas.media.packets import Index, is_whole

_SELF_CONTAINED = ("mjpeg", "prores", "rawvideo", "png")  # each frame
_PREDICTED = ("h264", "hevc", "vp9", "av1")
ONE_FRAME_A_PACKET = _SELF_CONTAINED + _PREDICTED


def has_shortcut(index: Index) -> bool:
    """Whether the packets' times alone give each frame's number."""
    if index.codec not in (ONE_FRAME_A_PACKET if index.demuxer in ("mov", "matroska") else _SELF_CONTAINED):
        return False
    stamps: list[Any] = [entry.pts for entry in index.shown]
    first = index.entries[0]
    if index.corrupt or index.changes_setup or first.pts is None or None in stamps:
        return False
    return first.is_key and first.pts <= min(stamps) and len(set(stamps)) == len(stamps)


def decode_only(container: Any, stream: Any, index: Index, numbers: list[int]) -> Iterator[tuple[int, Any]]:
    """The frames with their numbers. They are retracted at any sign that decoding everything might give others."""
    entries: list[Any] = index.entries
    in_order = sorted((place for place, entry in enumerate(entries) if entry.is_shown), key=lambda p: entries[p].pts)
    wanted = {in_order[number] for number in numbers}
    number_of = {entries[in_order[number]].pts: number for number in numbers}
    needed = _needed(entries, wanted)
    last = max(needed)
    decoder = stream.cctx
    unwanted = "NONREF" if _may_skip(index.codec, decoder.extradata) else "DEFAULT"
    starts = set()
    try:
        for place, packet in zip(range(last + 1), filter(is_whole, container.demux(stream)), strict=False):
            if place not in needed:
                continue
            if place - 1 not in needed:
                starts.add(packet.pts)
            decoder.skip_frame = "DEFAULT" if place in wanted else unwanted
            frames = decoder.decode(packet)
            if place + 1 not in needed:
                frames += decoder.decode(None)
                decoder.flush_buffers()
            for frame in frames:
                if is_flawed(frame) or frame.interlaced_frame or (frame.pts in starts and not frame.key_frame):
                    raise RetractedError
                if frame.pts in number_of:
                    yield number_of.pop(frame.pts), frame
    except av.FFmpegError:
        raise RetractedError from None
    if number_of:
        raise RetractedError


def is_flawed(frame: Any) -> bool:
    return frame.is_corrupt or bool(frame.decode_error_flags)


def _needed(entries: list[Any], wanted: set[int]) -> set[int]:
    """A frame that is shown before the key frame that it follows refers to the group before that, too."""
    needed: set[int] = set()
    for place in wanted:
        start = place
        while start and not (entries[start].is_key and (entries[start].pts or 0) <= entries[place].pts):
            start -= 1
        needed.update(range(start, place + 1))
    return needed


def _may_skip(codec: str, setup: bytes | None) -> bool:
    """In HEVC a higher temporal layer may refer to a "non-reference" frame. Byte 21 of its setup counts the layers."""
    if codec == "hevc":
        return setup is not None and len(setup) > 21 and setup[21] >> 3 & 7 == 1
    return codec == "h264"
