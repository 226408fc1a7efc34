"""fas predict and fas export."""

import dataclasses
import itertools
import json as json_format
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from fas.cli.parsing import Running, Runtime
from fas.cli.printing import printable
from fas.errors import FasError
from fas.files import replacing

if TYPE_CHECKING:
    from fas.runs.detector import Detector, Prediction

FEW_INPUTS = 4  # for more, it pays to prepare an exported file's weights first


def predict(
    run: Path,
    inputs: list[str],
    /,
    json: bool = False,
    threshold: float | None = None,
    frame_scores: bool = False,
    every_frame: bool = False,
    annotate: Path | None = None,
    stream: bool = False,
    runtime: Running = Runtime(),
) -> int:
    """Prints a verdict for each input: bonafide, attack, no_face or error. The status is 1 after any error.

    Args:
        run: A run folder, or a file that `fas export` wrote.
        inputs: Images, videos and folders of them; or a camera, such as /dev/video0, until Ctrl-C.
        json: Print a JSON object on each line.
        threshold: Instead of the run's own.
        frame_scores: Also print the score of each of a video's frames.
        every_frame: Score all of a video, not the evenly spaced frames that evaluation uses.
        annotate: Write copies with boxes and verdicts into this folder.
        stream: The input is an RTSP address, or the HTTP address of an MJPEG stream. Watch it until Ctrl-C.
    """
    from fas.runs.detector import load
    from fas.runs.results import failed

    if threshold is not None and not 0 <= threshold <= 1:
        raise FasError(f"--threshold must be between 0 and 1, not {threshold}")
    is_live = stream or (len(inputs) == 1 and os.path.exists(inputs[0]) and Path(inputs[0]).is_char_device())  # noqa: PTH110
    if is_live and (len(inputs) != 1 or annotate or every_frame or frame_scores):
        raise FasError("a camera or a stream comes alone. --annotate, --every-frame and --frame-scores are for files")
    is_long = is_live or every_frame or annotate or len(inputs) > FEW_INPUTS or any(map(os.path.isdir, inputs))
    detector = load(run, **dataclasses.asdict(runtime), brief=not is_long)
    if threshold is not None:
        detector.threshold = threshold
    if is_live:
        name = "stream" if stream else inputs[0]  # an address may hold a password
        for number, prediction in enumerate(detector.watch(inputs[0], stream=stream)):
            _print(f"{name}#{number}", prediction, json)
        return 0

    status = 0
    names, files = itertools.tee(_files(inputs, annotate))
    predictions = detector.predict_many((file for file, _ in files), every_frame=every_frame, frame_scores=frame_scores)
    for (name, inside), prediction in zip(names, predictions, strict=True):
        if annotate and prediction.verdict != "error":
            try:
                _annotate(detector, name, prediction, annotate / inside.parent)
            except FasError as error:
                prediction = failed(error)
        _print(name, prediction, json)
        if prediction.verdict == "error":
            status = 1
    return status


def _files(inputs: list[str], skipped: Path | None) -> Iterator[tuple[str, Path]]:
    """Each file, and its name within its input. A folder with nothing to score becomes an error line."""
    from fas.media.folders import media_files

    for source in inputs:
        name = None
        for name in media_files(Path(source), skipped) if os.path.isdir(source) else ():  # noqa: PTH112
            yield str(Path(source, name)), Path(name)
        if name is None:
            yield source, Path(Path(source).name)


def _print(name: str, prediction: "Prediction", as_json: bool) -> None:
    if as_json:
        fields = dataclasses.asdict(prediction)
        stated = {key: value for key, value in fields.items() if key == "score" or value not in (None, ())}
        print(json_format.dumps({"input": name, **stated}), flush=True)
        return
    score = "" if prediction.score is None else f"{prediction.score:.4f}"
    line = f"{prediction.verdict:<9}{score:<7} {name}"
    if prediction.frames_seen > 1:
        line += f" ({prediction.frames_judged} of {prediction.frames_seen} frames)"
    if prediction.reason:
        line += f": {prediction.reason}"
    print(printable(line), flush=True)
    for number, value in (prediction.frames or {}).items():
        print(f"  frame {number}: {'no face' if value is None else f'{value:.4f}'}")


def _annotate(detector: "Detector", source: str, prediction: "Prediction", folder: Path) -> None:
    """Under the first name that is free, so that nothing is replaced."""
    from fas.media.opening import open_media
    from fas.media.stills import Still
    from fas.media.writing import write_clip

    media = open_media(source)
    suffix = ".png" if isinstance(media, Still) else ".mp4"
    endings = itertools.chain([suffix], (f"-{number}{suffix}" for number in itertools.count(2)))
    names = (folder / f"{Path(source).stem}-annotated{ending}" for ending in endings)
    with replacing(next(name for name in names if not name.exists()), "annotated copy") as partial:
        if isinstance(media, Still):
            detector.annotate(media.picture(), prediction).save(partial, "PNG")
            return
        frames = (
            dataclasses.replace(frame, picture=detector.annotate(frame.picture, detector.predict(frame.picture)))
            for frame in media.every()
        )
        write_clip(partial, frames)


def export(
    run: Path,
    file: Path,
    /,
    precision: Literal["fp32", "int8"] = "fp32",
    crops_only: bool = False,
    pack: bool = False,
    weights: str | None = None,
) -> None:
    """Writes one ONNX file that goes from a whole frame to a verdict, after checking it against PyTorch.

    Args:
        run: A run folder.
        file: The .onnx file; with --pack, a folder.
        precision: int8 gives a smaller and faster file, whose scores move a little.
        crops_only: The model alone, for crops from your own detector.
        pack: Instead of ONNX, write the run with its backbone, for a machine with no network.
        weights: A local file of the backbone's weights, instead of a download.
    """
    from fas.runs import export as exporting

    exported = exporting.export(run, file, precision=precision, crops_only=crops_only, pack=pack, weights=weights)
    if pack:
        print(printable(f"Wrote {file}, a run that needs no network"))
        return
    size = file.stat().st_size / 1e6
    print(printable(f"Wrote {file}, {size:.0f} MB. onnxruntime's logits are within {exported.gap:.1e} of PyTorch's"))
