"""Opens a video, and learns what its packets tell without decoding: its frames' times, and whether any are missing."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import av
import numpy as np

from fas.media.clips import USUAL_DURATION, require_within_limits
from fas.media.formats import HEAD, VIDEO_FORMATS, format_of
from fas.media.origins import Origin, unreadable
from fas.media.truncation import Extent, is_cut

# FFmpeg gets an open file and no protocol, so no demuxer can open anything else.
_OPTIONS = {"format_whitelist": ",".join(VIDEO_FORMATS), "protocol_whitelist": "none"}
_UNKNOWN = "it is no image or video in a known format. A playlist is never followed"
_RESYNCHRONISING = ("matroska", "flv", "asf", "mpeg", "mpegts")  # demuxers that pass over damage without a word


@contextmanager
def opened(origin: Origin) -> Iterator[Any]:
    with origin.open() as file:
        try:
            container = av.open(file, "r", container_options=_OPTIONS)
        except (av.FFmpegError, OSError, ValueError, OverflowError):  # the file's own, for a seek to nowhere
            known = format_of(origin.read(HEAD))
            raise unreadable(origin.name, "it is truncated or damaged" if known else _UNKNOWN) from None
        try:
            with container:
                yield container
        except av.FFmpegError as error:
            raise unreadable(origin.name, error) from None


def video_stream(container: Any, name: str) -> Any:
    """The one that a player would show."""
    stream = container.streams.best("video")
    if stream is None or stream.cctx is None or stream.disposition & av.stream.Disposition.attached_pic:
        raise unreadable(name, "it has no video stream that FFmpeg decodes")
    width = round(stream.cctx.width * max(1.0, pixel_shape(stream)))
    require_within_limits(name, width * stream.cctx.height, stream.frames)
    return stream


def pixel_shape(stream: Any) -> float:
    return float(stream.sample_aspect_ratio or 1)


def is_whole(packet: Any) -> bool:
    """A dropped frame or a camera's spoiled buffer comes as an empty packet, which a decoder takes for the end."""
    return bool(packet.size) and not packet.is_corrupt


def usual_duration(stream: Any) -> float:
    rate = stream.average_rate or stream.guessed_rate
    return 1 / float(rate) if rate else USUAL_DURATION


class Entry(NamedTuple):
    pts: int | None
    dts: int | None
    duration: int
    is_key: bool
    is_shown: bool  # or else an edit list hides it
    bytes_skipped: int  # by the demuxer, since the last entry


class Index:
    """The whole packets of a video's stream, in the file's order."""

    def __init__(self, origin: Origin, container: Any, stream: Any) -> None:
        self.demuxer: str = container.format.name.split(",")[0]
        self.codec: str = stream.cctx.codec.canonical_name
        self.pixels: int = stream.cctx.width * stream.cctx.height
        self.entries: list[Entry] = []
        self.corrupt = 0  # packets, which are left out
        self.changes_setup = False  # of the decoder, in a packet that must therefore not be passed over
        self._tick = float(stream.time_base)
        self._usual_duration = usual_duration(stream)
        self._extent = Extent()
        self._ends_badly = False
        try:
            self._read(origin.name, container, stream)
        except av.FFmpegError:
            self._ends_badly = True
        self.shown = [entry for entry in self.entries if entry.is_shown]
        self.is_cut = self._ends_badly or is_cut(origin, container, stream, self._extent, self._usual_duration)

    def _read(self, name: str, container: Any, stream: Any) -> None:
        skipped = 0
        for packet in container.demux():
            if packet.size and packet.pos is not None:
                skipped += max(
                    0, packet.pos - self._extent.position - packet.size // 10
                )  # a tenth may be the container's own
            self._extent.add(packet)
            if packet.stream_index != stream.index or not packet.size:
                continue
            self._ends_badly = packet.is_corrupt
            if packet.is_corrupt:
                self.corrupt += 1
                continue
            self.changes_setup |= packet.has_sidedata("new_extradata")
            self.entries.append(
                Entry(packet.pts, packet.dts, packet.duration or 0, packet.is_keyframe, not packet.is_discard, skipped)
            )
            skipped = 0
            require_within_limits(name, frames=len(self.entries))  # not every header states a length

    def durations(self) -> list[float]:
        """Of the frames in the order shown, if each packet gives one."""
        stamps = [entry.pts for entry in self.shown]
        if None in stamps or self.demuxer == "avi":  # which stores no times of showing, so that FFmpeg guesses
            stamps = [entry.dts for entry in self.shown]
        if None in stamps or len(set(stamps)) < len(stamps) or self.demuxer == "mpeg":
            return [self._usual_duration] * len(stamps)
        ticks = np.array(stamps)
        steps = (np.diff(np.sort(ticks)) * self._tick).tolist()
        return [*steps, last_duration(self.shown[ticks.argmax()].duration * self._tick, steps)]

    def frames_expected(self) -> int:
        """A clip that was trimmed between key frames starts at the next one, and is none the worse for it."""
        start = next((place for place, entry in enumerate(self.entries) if entry.is_key), 0)
        first = self.entries[start].pts
        later = (entry for entry in self.entries[start:] if entry.is_shown)
        return sum(first is None or entry.pts is None or entry.pts >= first for entry in later)

    def frames_skipped(self) -> int:
        """About how many lay in bytes that the demuxer passed over.

        A held frame leaves a gap in time too, and padding a gap in the bytes. Only damage leaves both together.
        """
        timed = [entry for entry in self.entries if entry.pts is not None]
        if self.demuxer not in _RESYNCHRONISING or len(timed) < 3:
            return 0
        ticks = np.array([entry.pts for entry in timed])
        usual = max(1.0, float(np.median(np.diff(np.sort(ticks)))))
        by_time = (np.diff(np.maximum.accumulate(ticks)) / usual - 1).clip(0)
        skipped = np.array([entry.bytes_skipped for entry in timed[1:]])
        nearby = np.convolve(skipped, np.ones(9))[4:-4]  # a packet's stated place may be a few packets off
        by_bytes = nearby * len(self.entries) / self._extent.size
        missing = np.ptp(ticks) / usual + 1 - len(self.entries)  # reordered frames leave gaps that others fill
        return round(max(0, min(missing, np.minimum(by_time, by_bytes).sum())))


def last_duration(stated: float, others: list[float]) -> float:
    """Many files state none, or a token one."""
    usual = float(np.median(others)) if others else stated or USUAL_DURATION
    return stated if stated > usual / 2 else usual
