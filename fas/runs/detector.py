"""A trained run or an exported file as users call it: from a raw frame or a video to a verdict."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from fas.errors import FasError
from fas.faces.sampling import sample_clip
from fas.media.clips import Clip, Frame
from fas.media.opening import Source, lasting, open_media
from fas.media.stills import Still, as_rgb
from fas.progress import log
from fas.runs.results import Face, Prediction, failed, judge_clip, judge_frame, verdict_of
from fas.runs.scorer import Scorer, Seen
from fas.runs.watching import Track
from fas.threads import cpu_count, prefetched

__all__ = ["Detector", "Face", "Prediction", "load"]


class Detector:
    """Crops, normalises and decides as the run did in evaluation. Make one with `fas.load`.

    Threads can share it, and a forked process can go on using it.
    """

    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer
        self.crop = scorer.crop
        self.rules = scorer.rules
        self.threshold = scorer.threshold
        self._warned = False

    @property
    def model(self) -> Any:
        """The torch module of a run. An exported file has none."""
        return self._scorer.model  # type: ignore[attr-defined]

    def predict(
        self, source: Source, *, bgr: bool = False, every_frame: bool = False, frame_scores: bool = False
    ) -> Prediction:
        """The verdict on an image or a video, by the run's rules. What cannot be read raises a FasError.

        Args:
            source: a path, bytes, a binary file, a PIL image, or an [H, W, 3] array of RGB bytes.
            bgr: the array is in OpenCV's channel order.
            every_frame: score all of a video, not the evenly spaced frames that evaluation uses.
            frame_scores: also return a video's score for each frame.
        """
        media = open_media(source, bgr=bgr)
        if isinstance(media, Still):
            return self._judge([self._look(media)])[0]
        return self._judge_clip(media, every_frame, frame_scores)

    def predict_many(
        self, sources: Iterable[Source], *, bgr: bool = False, every_frame: bool = False, frame_scores: bool = False
    ) -> Iterator[Prediction]:
        """A prediction for each source in turn, with images scored in batches. A bad one gives the verdict "error"."""
        if isinstance(sources, str | bytes | os.PathLike):
            raise FasError("predict_many takes a list of files. For one, use predict")

        def take(source: Source) -> Source | Prediction:
            """Before the next one is asked for: a generator may reuse or close what it gave."""
            try:
                return lasting(source)
            except FasError as error:
                return failed(error)

        def look(source: Source | Prediction) -> Seen | Clip | Prediction:
            if isinstance(source, Prediction):
                return source
            try:
                media = open_media(source, bgr=bgr)
                return self._look(media) if isinstance(media, Still) else media
            except FasError as error:
                return failed(error)

        for chunk in self._in_chunks(map(take, sources)):
            items = list(prefetched(look, chunk, self._scorer.searchers))
            stills = iter(self._judge([item for item in items if isinstance(item, Seen)]))
            for item in items:
                if isinstance(item, Clip):
                    try:
                        item = self._judge_clip(item, every_frame, frame_scores)
                    except FasError as error:
                        item = failed(error)
                yield next(stills) if isinstance(item, Seen) else item

    def watch(
        self, camera: str = "/dev/video0", *, stream: bool = False, frames: int = 5, patience: float = 30
    ) -> Iterator[Prediction]:
        """Each time that the caller asks, takes a fresh frame, and decides over the last few of the same face.

        Args:
            camera: a Video4Linux device or, with `stream`, an RTSP address or the HTTP address of an MJPEG stream.
            frames: how many to decide over. More than half of them must show the face before it is bona fide.
            patience: for how many seconds to try again after a stream drops.
        """
        from fas.media.streams import live_frames  # FFmpeg takes a while to load

        if frames < 1:
            raise FasError(f"frames must be at least 1, not {frames}")
        track = Track(frames)
        live = live_frames(os.fspath(camera), stream=stream, patience=patience)
        return (track.add(frame.number, frame.time, self.predict(frame.picture), self.threshold) for frame in live)

    def annotate(self, image: Image.Image, prediction: Prediction) -> Image.Image:
        """A copy with each face's box, verdict and score."""
        image = as_rgb(image).copy()
        size = max(12, min(image.size) // 30)
        draw = ImageDraw.Draw(image)
        for face in prediction.faces:
            verdict = verdict_of(face.score, self.threshold)
            colour = "red" if verdict == "attack" else "lime"
            draw.rectangle(face.box, outline=colour, width=size // 6)
            place = face.box[0], max(0, face.box[1] - size * 1.3)
            draw.text(place, f"{verdict} {face.score:.2f}", colour, font_size=size, stroke_width=1, stroke_fill="black")
        return image

    def _look(self, still: Still) -> Seen:
        if self.crop.detector == "none" and not self._warned:
            self._warned = True
            log.warning(
                "This run was trained on ready crops, so each input is taken whole as a face. None is looked for"
            )
        return self._scorer.look(still)

    def _look_at(self, picture: Image.Image) -> Seen:
        return self._look(Still("the frame", picture))

    def _judge(self, frames: Sequence[Seen]) -> list[Prediction]:
        margins = iter(self._scorer.margins([face for seen in frames for face in seen.faces]))
        return [judge_frame(seen, [next(margins) for _ in seen.faces], self.rules, self.threshold) for seen in frames]

    def _judge_clip(self, clip: Clip, every_frame: bool, frame_scores: bool) -> Prediction:
        def look(frame: Frame) -> tuple[int, Seen]:
            return frame.number, self._look_at(frame.picture)

        if every_frame:
            seen: Iterable[tuple[int, Seen]] = prefetched(look, clip.every(), self._scorer.searchers)
        else:
            seen = sample_clip(clip, self.crop.frames, self._look_at, self._scorer.searchers)
        frames: list[tuple[int, Prediction]] = []
        for chunk in self._in_chunks(seen):
            numbers, sights = zip(*chunk, strict=True)
            frames += zip(numbers, self._judge(sights), strict=True)
        damage = clip.damage and f"cannot judge {clip.name}: {clip.damage}"
        prediction = judge_clip(frames, self.rules, self.threshold, damage)
        if frame_scores:
            return replace(prediction, frames={number: frame.score for number, frame in frames})
        return prediction

    def _in_chunks[Item](self, items: Iterable[Item]) -> Iterator[list[Item]]:
        remaining = iter(items)
        while chunk := list(itertools.islice(remaining, self._scorer.batch)):
            yield chunk


def is_exported(path: Path) -> bool:
    """Whether a file is anything but a run's model file, whose header is JSON after eight bytes of length."""
    if not path.is_file() or path.suffix == ".safetensors":
        return False
    with path.open("rb") as file:
        return file.read(10)[8:] != b'{"'


def load(
    run: str | os.PathLike[str],
    *,
    kernels: str = "auto",
    precision: str = "auto",
    device: str = "auto",
    weights: str | os.PathLike[str] | None = None,
    threads: int | None = None,
    brief: bool = False,
) -> Detector:
    """Opens a run's folder, its model.safetensors, or a file that `fas export` wrote. Only a run needs torch.

    Args:
        weights: a local file of the backbone's weights, instead of a download.
        threads: for an exported file; by default one for each CPU. A run uses torch's.
        brief: only a few pictures will follow. An exported file then opens sooner and smaller, and runs slower.
    """
    path = Path(run)
    if is_exported(path):
        from fas.runs.file_scorer import FileScorer

        if (kernels, precision, weights) != ("auto", "auto", None) or device not in ("auto", "cpu"):
            raise FasError(f"{path} runs on the CPU as it was exported. Kernels, precision and weights are for runs")
        if threads is not None and threads < 1:
            raise FasError(f"threads must be at least 1, not {threads}")
        return Detector(FileScorer(path, threads or cpu_count(), brief))
    if not path.exists():
        raise FasError(f"{path} is not a run or an exported file: it does not exist")
    if threads is not None:
        raise FasError("threads is for an exported file. For a run, call torch.set_num_threads")

    from fas.runs.checkpoint import Checkpoint
    from fas.runs.run_scorer import RunScorer

    backbone = os.fspath(weights) if weights else None
    return Detector(RunScorer(Checkpoint.read(path), kernels, precision, device, backbone))
