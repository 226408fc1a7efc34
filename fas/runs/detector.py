"""A trained run as users call it: from a raw frame or a video to a verdict."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image, ImageDraw

from fas.errors import FasError
from fas.faces.boxes import Box
from fas.faces.finding import load_detector, look_at
from fas.media.camera import fresh_frames
from fas.media.stills import as_rgb, is_video, model_input, read_image
from fas.media.video import all_frames, spaced_frames
from fas.progress import log
from fas.runs.checkpoint import Checkpoint
from fas.runs.processes import choose_device
from fas.runs.scoring import batch_size, margins, probabilities
from fas.threads import prefetched

MAX_FINDERS = 4  # threads; each brings a team of torch's own

Verdict = Literal["bonafide", "attack", "no_face", "error"]
Found = list[tuple[Box, np.ndarray]]  # each face of a frame, and the model's input for it


@dataclass(frozen=True)
class Face:
    box: Box  # left, top, right, bottom, in the upright frame
    score: float


@dataclass(frozen=True)
class Prediction:
    """`score` is the probability of attack. Accept only on `verdict == "bonafide"`."""

    verdict: Verdict
    score: float | None = None
    box: Box | None = None  # of the most suspect face
    faces: tuple[Face, ...] = ()  # of a still image
    frames: dict[int, float | None] | None = None  # of a video, on request: None where no face was found
    error: str | None = None


class Detector:
    """Crops, normalises and decides as the run did in evaluation. Make one with `fas.load`."""

    _warned = False

    def __init__(
        self, checkpoint: Checkpoint, kernels: str, precision: str, device: torch.device, weights: str | None
    ) -> None:
        self.checkpoint, self.crop, self.threshold = checkpoint, checkpoint.crop, checkpoint.threshold
        self.model = checkpoint.build(kernels, precision, device, weights)
        load_detector(self.crop)

    def predict(
        self,
        source: str | os.PathLike[str] | Image.Image | np.ndarray,
        *,
        bgr: bool = False,
        every_frame: bool = False,
        frame_scores: bool = False,
    ) -> Prediction:
        """The verdict on an image or a video. Of several faces the most suspect decides; a video takes the mean.

        Args:
            source: a file, a PIL image, or an [H, W, 3] array of RGB bytes.
            bgr: the array is in OpenCV's channel order.
            every_frame: score all of a video, not the evenly spaced frames that evaluation uses.
            frame_scores: also return a video's score for each frame.
        """
        if bgr and not isinstance(source, np.ndarray):
            raise FasError("bgr=True describes an array; files and PIL images carry their own channel order")
        if isinstance(source, np.ndarray):
            if source.dtype != np.uint8 or source.ndim != 3 or source.shape[2] != 3 or not source.size:
                raise FasError(f"an array must be uint8 of shape [H, W, 3], not {source.dtype} {list(source.shape)}")
            source = Image.fromarray(source[:, :, ::-1] if bgr else source)
        if isinstance(source, Image.Image):
            return self._judge([self._find(as_rgb(source))])[0]
        if Path(source).is_dir():
            raise FasError(f"{source} is a folder. Pass its files to predict_many")
        if is_video(path := os.fspath(source)):
            return self._video(path, every_frame, frame_scores)
        return self._judge([self._find(read_image(path))])[0]

    def predict_many(self, paths: Iterable[str | os.PathLike[str]], **options: bool) -> Iterator[Prediction]:
        """A prediction for each file in turn, with images scored in batches. A bad file gives the verdict "error"."""

        def look(path: str) -> Found | Prediction | str:
            try:
                return path if is_video(path) else self._find(read_image(path))
            except FasError as error:
                return Prediction("error", error=str(error))

        for chunk in self._in_chunks(look, map(os.fspath, paths)):
            stills = iter(self._judge([item for item in chunk if isinstance(item, list)]))
            for item in chunk:
                try:
                    result = self.predict(item, **options) if isinstance(item, str) else item
                except FasError as error:
                    result = Prediction("error", error=str(error))
                yield next(stills) if isinstance(result, list) else result

    def watch(self, camera: str = "/dev/video0") -> Iterator[Prediction]:
        """A prediction for a Video4Linux camera's next frame, each time that the caller asks for one."""
        return (self.predict(image) for image in fresh_frames(camera))

    def annotate(self, image: Image.Image, prediction: Prediction) -> Image.Image:
        image, size = as_rgb(image).copy(), max(12, min(image.size) // 30)
        draw = ImageDraw.Draw(image)
        for face in prediction.faces:
            colour = "red" if (verdict := self._verdict(face.score)) == "attack" else "lime"
            draw.rectangle(face.box, outline=colour, width=size // 6)
            place = face.box[0], max(0, face.box[1] - size * 1.3)
            draw.text(place, f"{verdict} {face.score:.2f}", colour, font_size=size, stroke_width=1, stroke_fill="black")
        return image

    def _in_chunks(self, look: Callable[[Any], Any], items: Iterator[Any]) -> Iterator[list[Any]]:
        """Looks for faces in a batch of frames at a time. In threads, since one frame hardly fills one core."""
        workers = min(torch.get_num_threads(), MAX_FINDERS)
        while chunk := list(prefetched(look, itertools.islice(items, batch_size(self.model.device)), workers)):
            yield chunk

    def _find(self, image: Image.Image) -> Found:
        if self.crop.detector == "none" and not self._warned:
            self._warned = True
            log.warning(
                "This run was trained on ready crops, so each input is taken whole as a face. None is looked for"
            )
        size = self.model.encoder.image_size
        view = self.checkpoint.settings.view
        return [(face.box, model_input(face.crops[view], size)) for face in look_at(image, self.crop, [view]).faces]

    def _verdict(self, score: float) -> Verdict:
        return "bonafide" if score < self.threshold else "attack"

    def _judge(self, frames: list[Found]) -> list[Prediction]:
        crops, size = [crop for found in frames for _, crop in found], batch_size(self.model.device)
        batches = (torch.from_numpy(np.stack(crops[start : start + size])) for start in range(0, len(crops), size))
        scores = iter([score for batch in batches for score in probabilities(margins(self.model, batch)).tolist()])
        predictions = []
        for found in frames:
            faces = tuple(Face(box, next(scores)) for box, _ in found)
            worst = max(faces, key=lambda face: face.score, default=None)
            predictions.append(
                Prediction(self._verdict(worst.score), worst.score, worst.box, faces)
                if worst
                else Prediction("no_face")
            )
        return predictions

    def _video(self, path: str, every_frame: bool, frame_scores: bool) -> Prediction:
        frames = all_frames(path) if every_frame else spaced_frames(path, self.crop.frames)
        total, count, worst, each = 0.0, 0, Prediction("no_face"), dict[int, float | None]()
        for chunk in self._in_chunks(lambda item: item and (item[0], self._find(item[1])), frames):
            predictions = iter(self._judge([item[1] for item in chunk if item]))
            for item in chunk:
                if item is None:
                    total, count, worst, each = 0.0, 0, Prediction("no_face"), {}
                    continue
                found = next(predictions)
                if frame_scores:
                    each[item[0]] = found.score
                if found.score is not None:
                    total, count = total + found.score, count + 1
                    worst = found if found.score >= (worst.score or 0) else worst
        scores = each if frame_scores else None
        return (
            Prediction(self._verdict(total / count), total / count, worst.box, frames=scores)
            if count
            else Prediction("no_face", frames=scores)
        )


def load(
    run: str | os.PathLike[str],
    *,
    kernels: str = "auto",
    precision: str = "auto",
    device: str = "auto",
    weights: str | None = None,
) -> Detector:
    """Opens a run folder, or its model.safetensors. Nothing in it is executed.

    Args:
        weights: a local file of the backbone's weights, instead of a download.
    """
    return Detector(Checkpoint.read(Path(run)), kernels, precision, choose_device(device), weights)
