"""Videos, read through FFmpeg."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import av
from PIL import Image

from fas.media.clips import MAX_PIXELS, Clip, Frame, Plan, RetractedError, Timeline, require_within_limits
from fas.media.origins import Origin, unreadable
from fas.media.packets import Index, is_whole, last_duration, opened, usual_duration, video_stream
from fas.media.rendering import Renderer
from fas.media.shortcut import ONE_FRAME_A_PACKET, decode_only, has_shortcut, is_flawed
from fas.threads import cpu_count

MOST_LOST = 0.05  # of a clip's frames, for it to count as whole

_MOST_THREADS = 16  # FFmpeg's own limit
_MOST_HELD = 200_000_000  # pixels of decoded frames, kept until their numbers are certain
_LONGEST_STEP = 10  # seconds. In a transport stream, a longer one is a new clock and no pause


class _Window(NamedTuple):
    frame: Any
    before: Any = None
    after: Any = None


def set_up_decoder(stream: Any, threads: int) -> None:
    if not threads:  # FFmpeg's own rule, but it would count the CPUs of a container's host
        cpus = cpu_count()
        threads = min(cpus + 1, _MOST_THREADS) if cpus > 1 else 1
    stream.cctx.thread_type = "AUTO"
    stream.cctx.thread_count = threads
    stream.cctx.options = {"max_pixels": str(2 * MAX_PIXELS)}  # the size may change after the header


class Video(Clip):
    """Its timeline comes from the packets, and is corrected whenever all frames were decoded."""

    def __init__(self, origin: Origin, threads: int) -> None:
        super().__init__(origin.name)
        self._origin = origin
        self._threads = threads
        with opened(origin) as container:
            stream = video_stream(container, self.name)
            self._renderer = Renderer(self.name, stream)
            self._index = Index(origin, container, stream)
        if not self._index.shown:
            raise unreadable(self.name, "no frame decodes")
        self.timeline = Timeline(self._index.durations())
        self._is_counted = False
        self._refused = 0  # packets, in the last pass
        self._held: dict[int, _Window] = {}
        if self._index.is_cut:
            self.damage = f"it is cut short after {self.timeline.times[-1]:.1f} s"
        self._note_losses(0)
        self._has_shortcut = not self.damage and has_shortcut(self._index)

    def every(self) -> Iterator[Frame]:
        time = 0.0
        for number, (window, duration) in enumerate(self._decode_all()):
            yield Frame(number, time, duration, self._renderer.picture(*window))
            time += duration

    def _prepare(self, plan: Plan) -> None:
        if self._is_counted:
            return
        wanted = plan(self.timeline)
        if len(wanted) * self._index.pixels > _MOST_HELD:
            wanted = {}
        if wanted:
            with suppress(RetractedError):
                self._held = {number: _Window(frame) for number, frame in self._by_shortcut(sorted(wanted))}
                return
        self._held = {number: window for number, (window, _) in enumerate(self._decode_all()) if number in wanted}

    def _hasty_pictures(self, numbers: list[int]) -> Iterator[tuple[int, Image.Image]]:
        for number, frame in self._by_shortcut(numbers):
            yield number, self._renderer.picture(frame)

    def _by_shortcut(self, numbers: list[int]) -> Iterator[tuple[int, Any]]:
        if self._is_counted or not self._has_shortcut:
            raise RetractedError
        try:
            with self._decoding() as (container, stream):
                yield from decode_only(container, stream, self._index, numbers)
        except RetractedError:
            self._has_shortcut = False
            raise

    def _pictures(self, numbers: list[int]) -> Iterator[tuple[int, Image.Image]]:
        held = self._held
        self._held = {}
        wanted = set(numbers)
        if wanted <= held.keys():
            for number in numbers:
                yield number, self._renderer.picture(*held.pop(number))
            return
        held.clear()
        for number, (window, _) in enumerate(itertools.islice(self._decode_all(), numbers[-1] + 1)):
            if number in wanted:
                yield number, self._renderer.picture(*window)

    @contextmanager
    def _decoding(self) -> Iterator[tuple[Any, Any]]:
        with opened(self._origin) as container:
            stream = video_stream(container, self.name)
            set_up_decoder(stream, self._threads)
            yield container, stream

    def _decode_all(self) -> Iterator[tuple[_Window, float]]:
        """Each frame that decodes, and how long it is shown. At the end the timeline and the damage are known."""
        durations: list[float] = []
        flawed = 0
        interlaced = False
        with self._decoding() as (container, stream):
            before = None
            frames: Iterator[Any] = itertools.chain(self._frames(container, stream), [None])
            for frame, after in itertools.pairwise(frames):
                durations.append(self._duration(frame, after, stream, durations))
                require_within_limits(self.name, frames=len(durations))
                flawed += is_flawed(frame)
                interlaced |= frame.interlaced_frame
                yield _Window(frame, before, after) if frame.interlaced_frame else _Window(frame), durations[-1]
                before = frame
        if not durations:
            raise unreadable(self.name, "no frame decodes")
        self.timeline = Timeline(durations)
        self._is_counted = True
        missing = self._refused
        if self._index.codec in ONE_FRAME_A_PACKET and not interlaced:  # whose fields may come in a packet each
            missing = self._index.frames_expected() - len(durations)
        self._note_losses(flawed + max(0, missing))

    def _frames(self, container: Any, stream: Any) -> Iterator[Any]:
        """A damaged packet is passed over, and counted."""
        self._refused = 0
        packets = itertools.islice(filter(is_whole, container.demux(stream)), len(self._index.entries))
        for packet in itertools.chain(packets, [None]):
            try:
                yield from stream.decode(packet)
            except av.FFmpegError:
                self._refused += 1

    def _duration(self, frame: Any, after: Any, stream: Any, earlier: list[float]) -> float:
        tick = float(stream.time_base)
        if after is None:
            return last_duration(frame.duration * tick, earlier)
        is_avi = self._index.demuxer == "avi"
        start, end = (each.dts if is_avi else each.best_effort_timestamp for each in (frame, after))
        if start is not None and end is not None and self._index.demuxer != "mpeg":  # which times only some frames
            step = (end - start) * tick
            if step > 0 and (step < _LONGEST_STEP or self._index.demuxer != "mpegts"):
                return step
        return earlier[-1] if earlier else usual_duration(stream)

    def _note_losses(self, in_decoding: int) -> None:
        unread = self._index.corrupt + self._index.frames_skipped()
        share = min(1, (unread + in_decoding) / (unread + len(self._index.shown)))
        if share > MOST_LOST and not self.damage:
            self.damage = f"{share:.0%} of its frames are damaged or lost"
