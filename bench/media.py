"""From files to verdicts, beside the best script that a user could assemble around the same model.

media_peer.py is that script. Its model is fas's own graph, under onnxruntime or OpenVINO, and in int8 also as NNCF
quantises it. `vs peer` is the speed-up over the fastest peer of the same precision. That peer's `model ms` is the time
of its model alone, which both sides must spend. The pictures are scikit-image's astronaut, moved about.

    python bench/media.py RUN [--rounds 3] [--jobs process photo clip detection prepare]
"""

import multiprocessing
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
import torch
from facenet_pytorch import MTCNN
from media_peer import Script, in_openvino, write_crops
from PIL import Image
from report import Row, options, publish
from runtimes import Network, quantise_for_openvino, under_onnxruntime
from skimage import data
from timing import Job, race, seconds

import fas
from fas.faces.finding import find_faces
from fas.faces.graph import FLOAT, Port, build, placeholder
from fas.memory import keep_freed_memory
from fas.runs.checkpoint import Checkpoint
from fas.runs.halving import halved
from fas.runs.quantising import quantised
from fas.runs.tracing import traced
from fas.settings.crop import CropSettings
from fas.threads import cpu_count

CPU = torch.device("cpu")
JOBS = ("process", "photo", "clip", "detection", "prepare")
PRECISIONS = ("fp32", "int8")

# A child reports its own peak, since one read from outside would start at this process's.
PEAK = "import re; print(re.search(r'VmHWM:\\s+(\\d+)', open('/proc/self/status').read())[1])"
COMMAND = "import sys, fas.cli; assert fas.cli.main(sys.argv[1:]) == 0"
PEER_PROCESS = """
import sys, numpy, facenet_pytorch, PIL.Image, fas.faces.runtime
session, image = fas.faces.runtime.open_session(sys.argv[1], 0, brief=True), PIL.Image.open(sys.argv[2])
port, box = session.get_inputs()[0], facenet_pytorch.MTCNN(min_face_size=36).detect(image)[0][0]
crop = numpy.asarray(image.crop(box.tolist()).resize(port.shape[:1:-1]), numpy.float32).transpose(2, 0, 1) / 255
session.run(None, {port.name: crop[None]})
"""


class Entrant(NamedTuple):
    name: str
    precision: str = ""

    @property
    def is_peer(self) -> bool:
        return self.name.startswith("peer")


BATCHED = Entrant("peer, OpenVINO, in one batch", "bf16")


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


def write_models(run: Path, folder: Path) -> Script:
    """The model alone and with no loop around it, as the peers' runtimes like it best. Returns the script for it."""
    checkpoint = Checkpoint.read(run)
    model = checkpoint.build("reference", "fp32", CPU).requires_grad_(False)
    boxes_wide = checkpoint.crop.context if checkpoint.settings.view == "context" else 1
    script = Script(boxes_wide, model.encoder.image_size[0], checkpoint.crop.frames)
    for name, batch, rewrite in (("fp32", 1, halved), ("int8", 1, quantised), ("batched", script.frames, halved)):
        images, shape = placeholder(), [batch, 3, script.side, script.side]
        logits = rewrite(traced(model, torch.zeros(shape), images), images)
        graph = build([Port("images", images, FLOAT, shape)], [Port("logits", logits, FLOAT, [batch, 2])])
        (folder / f"peer-{name}.onnx").write_bytes(graph.SerializeToString())
    return script


def peer_networks(folder: Path, is_clip: bool, has_bf16: bool) -> dict[Entrant, Network]:
    hint = "THROUGHPUT" if is_clip else "LATENCY"
    networks = {
        Entrant("peer, onnxruntime", each): under_onnxruntime(folder / f"peer-{each}.onnx") for each in PRECISIONS
    }
    for precision in ("fp32", "bf16") if has_bf16 else ("fp32",):
        networks[Entrant("peer, OpenVINO", precision)] = in_openvino(folder / "peer-fp32.onnx", precision, hint)
    networks[Entrant("peer, OpenVINO and NNCF", "int8")] = in_openvino(folder / "nncf.xml", "int8", hint)
    if is_clip and has_bf16:
        networks[BATCHED] = in_openvino(folder / "peer-batched.onnx", "bf16", "LATENCY")
    return networks


def best_peers(times: dict[Entrant, float]) -> dict[str, Entrant]:
    """By precision."""
    slowest_first = sorted(times, key=times.__getitem__, reverse=True)
    return {entrant.precision: entrant for entrant in slowest_first if entrant.is_peer}


def compared(job: str, times: dict[Entrant, float], more: dict[Entrant, Row] | None = None) -> Iterator[Row]:
    best = best_peers(times)
    for entrant in sorted(times, key=lambda entrant: entrant.precision):
        row = {"job": job, "run": entrant.name, "precision": entrant.precision, "ms": times[entrant] * 1e3}
        if entrant.precision in best:
            row["vs peer"] = times[best[entrant.precision]] / times[entrant]
        yield row | (more or {}).get(entrant, {})


def process(code: str, *arguments: object) -> tuple[float, float]:
    """Its seconds, and its peak in MB."""
    start = time.perf_counter()
    said = subprocess.check_output([sys.executable, "-c", f"{code}\n{PEAK}", *map(str, arguments)])
    return time.perf_counter() - start, int(said.split()[-1]) * 1024 / 1e6


def exports(run: Path, folder: Path) -> Iterator[Row]:
    for precision in PRECISIONS:
        file = folder / f"{precision}.onnx"
        taken, peak = process(COMMAND, "export", run, file, "--precision", precision)
        size = file.stat().st_size / 1e6
        yield {"job": "fas export", "precision": precision, "ms": taken * 1e3, "peak MB": peak, "file MB": size}


def whole_processes(run: Path, folder: Path, rounds: int) -> Iterator[Row]:
    photo = write_photo(folder / "small.jpg", 640, 480)
    commands: dict[Entrant, tuple[Any, ...]] = {Entrant("run", "auto"): (COMMAND, "predict", run)}
    for each in PRECISIONS:
        commands[Entrant("peer, onnxruntime", each)] = PEER_PROCESS, folder / f"peer-{each}.onnx"
        commands[Entrant("file", each)] = COMMAND, "predict", folder / f"{each}.onnx"
    times, peaks = {}, {}
    for entrant, line in commands.items():
        repeats = rounds if entrant.name == "file" else 1  # the others spend seconds on importing torch
        times[entrant], peak = np.median([process(*line, photo) for _ in range(repeats)], 0).tolist()
        peaks[entrant] = {"peak MB": peak}
    return compared("one photo, as a whole process", times, peaks)


def warm_predictions(run: Path, folder: Path, script: Script, inputs: dict[str, Path], rounds: int) -> Iterator[Row]:
    samples = np.concatenate(script.crops(write_video(folder / "samples.mp4", 640, 480, 4)))
    quantise_for_openvino(folder / "peer-fp32.onnx", folder / "nncf.xml", samples)
    usual = fas.load(run, device="cpu")
    has_bf16 = usual.model.encoder.dtype == torch.bfloat16
    detectors = {Entrant("run", "bf16" if has_bf16 else "fp32"): usual}
    detectors[Entrant("run", "int8")] = fas.load(run, device="cpu", precision="int8")
    detectors |= {Entrant("file", each): fas.load(folder / f"{each}.onnx") for each in PRECISIONS}

    for job, path in inputs.items():
        if any(detector.predict(path).score is None for detector in detectors.values()):
            raise SystemExit(f"{job} got no score")
        crops = script.crops(path)
        networks = peer_networks(folder, len(crops) > 1, has_bf16)
        jobs: dict[Entrant, Job] = {each: partial(detector.predict, path) for each, detector in detectors.items()}
        jobs |= {each: partial(script.judge, path, network, each == BATCHED) for each, network in networks.items()}
        times = race(jobs, CPU, rounds if len(crops) > 1 else 3 * rounds, rest=0.05)
        alone = {}
        for peer in best_peers(times).values():
            scoring = partial(script.score, crops, networks[peer], peer == BATCHED)
            alone[peer] = {"model ms": min(seconds(scoring, CPU) for _ in range(2)) * 1e3}
        yield from compared(job, times, alone)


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
        times[Entrant(name)] = (time.process_time() - start) / len(images)
    yield from compared("find faces in 640x480, CPU time", times)


def preparation(folder: Path, rounds: int) -> Iterator[Row]:
    """Twelve clips, in a process for each CPU. Ours writes two crops of a face, the peer one."""
    (clips := folder / "clips/live").mkdir(parents=True)
    paths = [write_video(clips / f"{count}.mp4", 640, 480, count) for count in range(54, 66)]
    crop = CropSettings()

    def peer() -> None:
        with multiprocessing.get_context("fork").Pool(cpu_count(), torch.set_num_threads, (1,)) as pool:
            pool.map(partial(write_crops, folder=folder, count=crop.frames, side=crop.size), paths, chunksize=1)

    def ours() -> None:
        fas.prepare(clips.parent, out=tempfile.mkdtemp(dir=folder))

    yield from compared(
        "prepare 12 clips of 2 s, 640x480", race({Entrant("peer"): peer, Entrant("ours"): ours}, CPU, rounds)
    )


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
            script = write_models(given.run, folder)
        if "process" in given.jobs:
            rows += whole_processes(given.run, folder, given.rounds)
        if inputs:
            rows += warm_predictions(given.run, folder, script, inputs, given.rounds)
    publish("media", rows, given)
