"""From files to verdicts, beside the best script that a user could assemble around the same model.

That script has OpenCV, facenet-pytorch's MTCNN, and the model of `fas export --crops-only` under OpenVINO or
onnxruntime, each with its defaults. The pictures are scikit-image's astronaut, moved about. `vs peer` is the speed-up
over the fastest peer.

    python bench/media.py RUN [--rounds 3] [--jobs process photo clip detection prepare]
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np
import torch
from facenet_pytorch import MTCNN
from PIL import Image
from report import Row, options, publish
from skimage import data
from timing import Job, race

import fas
from fas.faces.finding import find_faces
from fas.faces.runtime import open_session
from fas.media.clips import evenly_spaced
from fas.memory import keep_freed_memory
from fas.runs.checkpoint import Checkpoint
from fas.settings.crop import CropSettings
from fas.threads import cpu_count

CPU = torch.device("cpu")
JOBS = ("process", "photo", "clip", "detection", "prepare")
PRECISIONS = ("fp32", "int8")

# A child reports its own peak, since one read from outside would start at this process's.
PEAK = "import re; print(re.search(r'VmHWM:\\s+(\\d+)', open('/proc/self/status').read())[1])"
COMMAND = "import sys, fas.cli; assert fas.cli.main(sys.argv[1:]) == 0"
PEER_PROCESS = """
import sys, numpy, onnxruntime, facenet_pytorch, PIL.Image
session, image = onnxruntime.InferenceSession(sys.argv[1]), PIL.Image.open(sys.argv[2])
port, box = session.get_inputs()[0], facenet_pytorch.MTCNN(min_face_size=36).detect(image)[0][0]
crop = numpy.asarray(image.crop(box.tolist()).resize(port.shape[:1:-1]), numpy.float32).transpose(2, 0, 1) / 255
session.run(["score"], {port.name: crop[None]})
"""

Network = Callable[[np.ndarray], object]


def frames(width: int, height: int, count: int) -> Iterator[Image.Image]:
    photograph = Image.fromarray(data.astronaut())
    for number in range(count):
        shift = 20 * (1 + np.sin(number / 15))
        yield photograph.resize((width, height), box=(shift, 0, shift + 440, 440 * height / width))


def write_photo(path: Path, width: int, height: int) -> Path:
    """With a sensor's noise, which is much of what a decoder has to read."""
    pixels = np.asarray(next(frames(width, height, 1)))
    noise = np.random.default_rng(0).integers(-5, 6, (height, width, 1), np.int16)
    Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8)).save(path, quality=92)
    return path


def write_video(path: Path, width: int, height: int, count: int) -> Path:
    """H.264 at 30 frames a second."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 30, options={"preset": "veryfast"})
        stream.cctx.width, stream.cctx.height = width, height
        for image in frames(width, height, count):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.asarray(image), format="rgb24")))
        container.mux(stream.encode())
    return path


def plain_frames(path: Path, count: int) -> list[np.ndarray]:
    """The same frames as ours. Those in between are grabbed and never converted."""
    if path.suffix == ".jpg":
        return [cv2.cvtColor(np.asarray(cv2.imread(str(path))), cv2.COLOR_BGR2RGB)]
    capture = cv2.VideoCapture(str(path))
    wanted = evenly_spaced(int(capture.get(cv2.CAP_PROP_FRAME_COUNT)), count)
    kept = []
    for number in range(wanted[-1] + 1):
        capture.grab()
        if number in wanted:
            kept.append(cv2.cvtColor(capture.retrieve()[1], cv2.COLOR_BGR2RGB))
    return kept


def plain_crop(mtcnn: MTCNN, image: np.ndarray, boxes_wide: float, side: int) -> np.ndarray:
    """MTCNN searches a small copy, and for no smaller faces than ours does."""
    scale = min(1, 320 / min(image.shape[:2]))
    box = mtcnn.detect(cv2.resize(image, None, fx=scale, fy=scale))[0][0].astype(float) / scale
    centre, reach = (box[:2] + box[2:]) / 2, (box[2:] - box[:2]).max() * boxes_wide / 2
    left, top, right, bottom = np.concatenate([centre - reach, centre + reach]).clip(0).astype(int)
    return cv2.resize(image[top:bottom, left:right], (side, side), interpolation=cv2.INTER_AREA)


def peer_networks(file: Path) -> tuple[dict[str, Network], int]:
    """Each takes one crop. Also returns its side."""
    os.environ["CI"] = "true"  # turns OpenVINO's telemetry off
    import openvino

    session = open_session(file, cpu_count())
    port = session.get_inputs()[0]
    compiled = openvino.Core().compile_model(file, "CPU", {"PERFORMANCE_HINT": "LATENCY"})
    networks: dict[str, Network] = {
        "peer, onnxruntime": lambda images: session.run(["score"], {port.name: images}),
        "peer, OpenVINO": compiled,
    }
    return networks, port.shape[-1]


def compared(job: str, times: dict[str, float]) -> Iterator[Row]:
    best = min(seconds for name, seconds in times.items() if name.startswith("peer"))
    for name, seconds in times.items():
        yield {"job": job, "run": name, "ms": seconds * 1e3, "vs peer": best / seconds}


def process(code: str, *arguments: object) -> tuple[float, float]:
    """Its seconds, and its peak in MB."""
    start = time.perf_counter()
    said = subprocess.check_output([sys.executable, "-c", f"{code}\n{PEAK}", *map(str, arguments)])
    return time.perf_counter() - start, int(said.split()[-1]) * 1024 / 1e6


def exports(run: Path, folder: Path) -> Iterator[Row]:
    for precision in PRECISIONS:
        file = folder / f"{precision}.onnx"
        seconds, peak = process(COMMAND, "export", run, file, "--precision", precision)
        size = file.stat().st_size / 1e6
        yield {"job": "fas export", "run": precision, "ms": seconds * 1e3, "peak MB": peak, "file MB": size}
    fas.export(run, folder / "crops.onnx", crops_only=True)


def whole_processes(run: Path, folder: Path, rounds: int) -> Iterator[Row]:
    photo = write_photo(folder / "small.jpg", 640, 480)
    commands: dict[str, tuple[Any, ...]] = {
        "peer, onnxruntime": (PEER_PROCESS, folder / "crops.onnx"),
        "run": (COMMAND, "predict", run),
    }
    commands |= {f"file, {name}": (COMMAND, "predict", folder / f"{name}.onnx") for name in PRECISIONS}
    found = {name: np.median([process(*line, photo) for _ in range(rounds)], 0) for name, line in commands.items()}
    for row in compared("one photo, as a whole process", {name: float(each[0]) for name, each in found.items()}):
        yield row | {"peak MB": float(found[row["run"]][1])}


def warm_predictions(run: Path, folder: Path, inputs: dict[str, Path], rounds: int) -> Iterator[Row]:
    checkpoint, mtcnn = Checkpoint.read(run), MTCNN(min_face_size=24)
    boxes_wide = checkpoint.crop.context if checkpoint.settings.view == "context" else 1
    networks, side = peer_networks(folder / "crops.onnx")
    detectors = {"run": fas.load(run, device="cpu"), "run, int8": fas.load(run, device="cpu", precision="int8")}
    detectors |= {f"file, {name}": fas.load(folder / f"{name}.onnx") for name in PRECISIONS}

    def peer(network: Network, path: Path) -> None:
        crops = [plain_crop(mtcnn, image, boxes_wide, side) for image in plain_frames(path, checkpoint.crop.frames)]
        network(np.stack(crops).transpose(0, 3, 1, 2).astype(np.float32) / 255)

    for job, path in inputs.items():
        if any(detector.predict(path).score is None for detector in detectors.values()):
            raise SystemExit(f"{job} got no score")
        jobs: dict[str, Job] = {name: partial(peer, network, path) for name, network in networks.items()}
        jobs |= {name: partial(detector.predict, path) for name, detector in detectors.items()}
        yield from compared(job, race(jobs, CPU, rounds))


def detection() -> Iterator[Row]:
    """In CPU time, over all threads."""
    images = list(frames(640, 480, 50))
    finders: dict[str, Callable[[Image.Image], object]] = {"peer, facenet-pytorch": MTCNN(min_face_size=36).detect}
    finders |= {name: partial(find_faces, settings=CropSettings(detector=name)) for name in ("mtcnn", "mtcnn-v2")}
    times = {}
    for name, find in finders.items():
        find(images[0])
        start = time.process_time()
        for image in images:
            find(image)
        times[name] = (time.process_time() - start) / len(images)
    yield from compared("find faces in 640x480, CPU time", times)


def preparation(folder: Path, rounds: int) -> Iterator[Row]:
    """Twelve clips of different lengths. Ours writes two crops of each face, and the peer one."""
    (clips := folder / "clips/live").mkdir(parents=True)
    paths = [write_video(clips / f"{count}.mp4", 640, 480, count) for count in range(54, 66)]
    mtcnn, crop = MTCNN(min_face_size=24), CropSettings()

    def peer() -> None:
        for path in paths:
            for number, image in enumerate(plain_frames(path, crop.frames)):
                cv2.imwrite(str(folder / f"{path.stem}-{number}.png"), plain_crop(mtcnn, image, 1, crop.size))

    def ours() -> None:
        fas.prepare(clips.parent, out=tempfile.mkdtemp(dir=folder))

    yield from compared("prepare 12 clips of 2 s, 640x480", race({"peer": peer, "ours": ours}, CPU, rounds))


if __name__ == "__main__":
    parser = options(__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    given = parser.parse_args()
    given.device = CPU
    keep_freed_memory()
    rows: list[Row] = []
    with tempfile.TemporaryDirectory() as scratch:
        folder, inputs = Path(scratch), {}
        if "prepare" in given.jobs:
            rows += preparation(folder, given.rounds)
        if "detection" in given.jobs:
            rows += detection()
        if "photo" in given.jobs:
            inputs["a JPEG of 12 megapixels"] = write_photo(folder / "large.jpg", 4000, 3000)
        if "clip" in given.jobs:
            inputs["a 1080p clip of 10 s"] = write_video(folder / "clip.mp4", 1920, 1080, 300)
        if inputs or "process" in given.jobs:
            rows += exports(given.run, folder)
        if "process" in given.jobs:
            rows += whole_processes(given.run, folder, given.rounds)
        if inputs:
            rows += warm_predictions(given.run, folder, inputs, given.rounds)
    publish("media", rows, given)
