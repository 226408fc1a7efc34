"""Whether a video's file was cut short. FFmpeg reads on without a word, and each container tells differently."""

import re
from dataclasses import dataclass
from typing import Any

import av

from fas.media.formats import format_of
from fas.media.origins import Origin

_HEADER = 2**16  # bytes
_LONGEST_PADDING = 2**13
_TRANSPORT_PACKETS = (188, 192, 204)  # their sizes
_ASF_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_MATROSKA_SEGMENT = re.compile(rb"\x18\x53\x80\x67\x01(.{7})", re.DOTALL)
_MATROSKA_TRAILER = re.compile(rb"\x1c\x53\xbb\x6b|\x12\x54\xc3\x67|\x11\x4d\x9b\x74")  # cues, tags or contents
_BLOCK_OVERHEAD = 64  # bytes, at most


@dataclass
class Extent:
    """How far the packets of all streams reach."""

    time: float = 0  # in seconds
    position: int = 0  # in the file
    size: int = 0  # of them all

    def add(self, packet: Any) -> None:
        self.size += packet.size
        if packet.size and packet.pos is not None:
            self.position = packet.pos + packet.size + sum(data.data_size for data in packet.iter_sidedata())
        stamp = packet.dts if packet.pts is None else packet.pts
        if stamp is not None:
            self.time = max(self.time, (stamp + (packet.duration or 0)) * float(packet.time_base))


def is_cut(origin: Origin, container: Any, stream: Any, extent: Extent, frame_duration: float) -> bool:
    demuxer = container.format.name.split(",")[0]
    if demuxer == "mov":
        return any(entry.pos + entry.size > container.size for entry in stream.index_entries)
    with origin.open() as file:
        header = file.read(_HEADER)
        file.seek(max(extent.position, container.size - _HEADER))
        tail = file.read()  # of what follows the last packet
    if demuxer == "matroska" and not container.duration:  # as browsers record it
        return len(tail) > _BLOCK_OVERHEAD and not _MATROSKA_TRAILER.search(tail)
    if demuxer in ("flv", "mpeg", "mpegts") and tail.endswith(bytes(_LONGEST_PADDING)):
        return True  # a download that was given its full size first
    if demuxer == "mpegts":
        return format_of(header) == "mpegts" and all(container.size % size for size in _TRANSPORT_PACKETS)
    if demuxer == "asf" and _stated_size(demuxer, header) > container.size:  # FFmpeg then drops the stated time
        return True
    if _stated_size(demuxer, header) == container.size and extent.size > 0.9 * container.size:
        return False  # so a longer stated time is a held last frame
    return _stated_time(demuxer, container, stream) > extent.time + 2.5 * frame_duration


def _stated_time(demuxer: str, container: Any, stream: Any) -> float:
    """In seconds, or 0."""
    if demuxer == "avi":  # FFmpeg scales its duration down to the bytes that are there
        return stream.frames * float(stream.time_base)
    if demuxer in ("matroska", "flv", "asf", "mxf") and container.duration_estimation_method == "stream":
        return (container.duration or 0) / av.time_base
    return 0


def _stated_size(demuxer: str, header: bytes) -> int:
    """Of the whole file, or 0."""
    if demuxer == "avi":
        return 8 + int.from_bytes(header[4:8], "little")
    if demuxer == "asf":
        return int.from_bytes(header.partition(_ASF_PROPERTIES)[2][24:32], "little")
    if demuxer == "matroska" and (found := _MATROSKA_SEGMENT.search(header)):
        return found.end() + int.from_bytes(found[1])
    return 0
