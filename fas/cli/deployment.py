"""fas predict and fas export."""

import dataclasses
import itertools
import json as json_format
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from fas.cli.parsing import Running, Runtime
from fas.cli.printing import printable
from fas.errors import FasError
from fas.files import replacing, require_distinct

if TYPE_CHECKING:
    from fas.runs.detector import Detector, Prediction


def predict(
    run: Path,
    inputs: list[Path],
    /,
    json: bool = False,
    threshold: float | None = None,
    frame_scores: bool = False,
    every_frame: bool = False,
    annotate: Path | None = None,
    runtime: Running = Runtime(),
) -> int:
    """Prints a verdict for each input: bonafide, attack, no_face or error. The status is 1 after any error.

    Args:
        run: A run folder.
        inputs: Images, videos and folders of them; or a camera, such as /dev/video0, until Ctrl-C.
        json: Print a JSON object on each line.
        threshold: Instead of the run's own.
        frame_scores: Also print the score of each of a video's frames.
        every_frame: Score all of a video, not the evenly spaced frames that evaluation uses.
        annotate: Write copies with boxes and verdicts into this folder.
    """
    from fas.runs.detector import Prediction

    if threshold is not None and not 0 <= threshold <= 1:
        raise FasError(f"--threshold must be between 0 and 1, not {threshold}")
    detector, failed = runtime.load(run), False
    detector.threshold = detector.threshold if threshold is None else threshold
    if len(inputs) == 1 and inputs[0].is_char_device():
        if annotate or every_frame or frame_scores:
            raise FasError("--annotate, --every-frame and --frame-scores are for files, not for a camera")
        for number, prediction in enumerate(detector.watch(str(inputs[0]))):
            _print(f"{inputs[0]}#{number}", prediction, json)
        return 0
    names, files = itertools.tee(_files(inputs, annotate))
    predictions = detector.predict_many((file for file, _ in files), every_frame=every_frame, frame_scores=frame_scores)
    for (name, inside), prediction in zip(names, predictions, strict=True):
        if annotate and prediction.verdict != "error":
            try:
                _annotate(detector, name, prediction, annotate / inside.parent)
            except FasError as error:
                prediction = Prediction("error", error=str(error))
        _print(str(name), prediction, json)
        failed |= prediction.verdict == "error"
    return int(failed)


def _files(inputs: list[Path], skipped: Path | None) -> Iterator[tuple[Path, Path]]:
    """Each file, and its name within its input. A folder with nothing to score becomes an error line."""
    from fas.media.folders import media_files

    for source in inputs:
        name = None
        for name in media_files(source, skipped) if source.is_dir() else ():
            yield source / name, Path(name)
        if name is None:
            yield source, Path(source.name)


def _print(name: str, prediction: "Prediction", as_json: bool) -> None:
    if as_json:
        fields = {key: value for key, value in dataclasses.asdict(prediction).items() if value or key == "score"}
        print(json_format.dumps({"input": name, **fields}), flush=True)
        return
    score = "" if prediction.score is None else f"{prediction.score:.4f}"
    print(
        printable(f"{prediction.verdict:<9}{score:<7} {name}" + (f": {prediction.error}" if prediction.error else "")),
        flush=True,
    )
    for number, value in (prediction.frames or {}).items():
        print(f"  frame {number}: {'no face' if value is None else f'{value:.4f}'}")


def _annotate(detector: "Detector", source: Path, prediction: "Prediction", folder: Path) -> None:
    from fas.media.stills import is_video, read_image
    from fas.media.video import all_frames, frame_rate, write_video

    suffix = ".mp4" if is_video(source) else ".png"
    names = (folder / f"{source.stem}-annotated{f'-{n}' if n > 1 else ''}{suffix}" for n in itertools.count(1))
    with replacing(next(name for name in names if not name.exists())) as partial:
        if is_video(source):
            frames = (detector.annotate(image, detector.predict(image)) for _, image in all_frames(str(source)))
            write_video(partial, frames, frame_rate(str(source)))
        else:
            detector.annotate(read_image(source), prediction).save(partial, "PNG")


def export(run: Path, file: Path, /, weights: str | None = None) -> None:
    """Writes a run as one ONNX model, after checking it against PyTorch.

    Args:
        run: A run folder.
        file: The .onnx file.
        weights: A local file of the backbone's weights, instead of a download.
    """
    from fas.runs.checkpoint import Checkpoint
    from fas.runs.export import export as write_onnx

    require_distinct(file, run, *run.glob("*.safetensors"))
    gap = write_onnx(Checkpoint.read(run), file, weights)
    print(f"Wrote {file}. At batch 1 and 3, onnxruntime's logits are within {gap:.1e} of PyTorch's")
