"""From files to crops and to verdicts, beside a plain script of OpenCV, MTCNN and the fp32 PyTorch model.

The pictures are scikit-image's astronaut, moved about. The model is ViT-B/16 with random weights.
"""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
import torch
from facenet_pytorch import MTCNN
from models import ours, peer
from PIL import Image
from report import Row, options, publish
from skimage import data
from timing import Job, race, seconds

import fas
from fas.data.prepare import prepare
from fas.data.samples import Sample
from fas.faces.crops import find_faces
from fas.media.stills import is_video, read_image
from fas.media.video import evenly_spaced, spaced_frames, write_video
from fas.memory import keep_freed_memory
from fas.runs.checkpoint import Checkpoint
from fas.runs.export import export
from fas.settings.crop import CropSettings
from fas.settings.training import TrainSettings

CPU, CROP = torch.device("cpu"), CropSettings()


def frames(width: int, height: int, count: int) -> Iterator[Image.Image]:
    photograph = Image.fromarray(data.astronaut())
    for i in range(count):
        shift = 20 * (1 + np.sin(i / 15))
        yield photograph.resize((width, height), box=(shift, 0, shift + 440, 440 * height / width))


def clip(path: Path, width: int, height: int, count: int) -> Path:
    write_video(path, frames(width, height, count), 30)
    return path


def plain_frames(path: Path) -> list[np.ndarray]:
    """The same frames as ours. Those in between are grabbed and never converted."""
    if not is_video(path):
        return [cv2.cvtColor(np.asarray(cv2.imread(str(path))), cv2.COLOR_BGR2RGB)]
    capture, kept, number = cv2.VideoCapture(str(path)), [], 0
    wanted = evenly_spaced(int(capture.get(cv2.CAP_PROP_FRAME_COUNT)), CROP.frames)
    while capture.grab():
        if number in wanted:
            kept.append(cv2.cvtColor(capture.retrieve()[1], cv2.COLOR_BGR2RGB))
        number += 1
    return kept


def plain_crops(mtcnn: MTCNN, images: list[np.ndarray]) -> list[np.ndarray]:
    """MTCNN looks for no smaller faces than ours does."""
    crops = []
    for image in images:
        mtcnn.min_face_size = max(24, round(CROP.min_face * min(image.shape[:2])))
        left, top, right, bottom = np.maximum(mtcnn.detect(image)[0][0].astype(int), 0)
        crops.append(cv2.resize(image[top:bottom, left:right], (224, 224)))
    return crops


def preparation(folder: Path, mtcnn: MTCNN) -> Iterator[Row]:
    for name, shape, copies in (("640x480, 2 s", (640, 480, 60), 24), ("1080p, 5 s", (1920, 1080, 150), 6)):
        first = clip(folder / f"{shape[0]}.mp4", *shape)
        paths = [folder / f"{shape[0]}-{i}.mp4" for i in range(copies)]
        for path in paths:
            path.hardlink_to(first)

        def plain(paths: list[Path] = paths) -> None:
            for path in paths:
                for i, crop in enumerate(plain_crops(mtcnn, plain_frames(path))):
                    cv2.imwrite(f"{path}-{i}.png", crop)

        def fresh(paths: list[Path] = paths) -> None:
            prepare([Sample(str(path), 0) for path in paths], Path(tempfile.mkdtemp(dir=folder)), CROP)

        times = race({"plain": plain, "ours": fresh}, CPU, rounds=3)
        for label, time in times.items():
            yield {
                "job": f"prepare {copies} clips, {name}",
                "run": label,
                "ms": time * 1e3,
                "vs plain": times["plain"] / time,
            }


@torch.no_grad()
def prediction(folder: Path, mtcnn: MTCNN, count: int) -> Iterator[Row]:
    model = ours("base", CPU)
    plain_model, settings = peer("base", model), TrainSettings(pretrained=False)
    checkpoint = Checkpoint(dict(model.trainable()), settings, CROP, 0.5, "default", 0, model.fingerprint, [])
    checkpoint.write(folder / "run")
    detector, stills = fas.load(folder / "run", device="cpu"), [folder / f"{i}.jpg" for i in range(count)]
    for path, image in zip(stills, frames(640, 480, count), strict=True):
        image.save(path, quality=92)
    video = clip(folder / "video.mp4", 1920, 1080, 150)

    def plain(paths: list[Path]) -> None:
        for path in paths:
            plain_model(torch.from_numpy(np.stack(plain_crops(mtcnn, plain_frames(path)))).permute(0, 3, 1, 2) / 255)

    def predict(paths: list[Path]) -> None:
        if {found.verdict for found in detector.predict_many(paths)} - {"bonafide", "attack"}:
            raise SystemExit("a picture got no verdict")

    def decode(path: Path) -> list[Image.Image]:
        return (
            [item[1] for item in spaced_frames(str(path), CROP.frames) if item]
            if is_video(path)
            else [read_image(path)]
        )

    for name, paths, rounds in (
        ("one image", stills[:1], 15),
        ("1080p video, 5 s", [video], 3),
        (f"{count} images", stills, 1),
    ):
        jobs: dict[str, Job] = {"plain": partial(plain, paths), "ours": partial(predict, paths)}
        times = race(jobs, CPU, rounds) if rounds > 1 else {label: seconds(job, CPU) for label, job in jobs.items()}
        decoding = detection = 0.0
        for path in paths:
            decoding += seconds(partial(decode, path), CPU)
            detection += sum(seconds(partial(find_faces, image, CROP), CPU) for image in decode(path))
        yield {"job": f"predict {name}", "run": "plain", "ms": times["plain"] * 1e3, "vs plain": 1.0}
        yield {
            "job": f"predict {name}",
            "run": "ours",
            "ms": times["ours"] * 1e3,
            "vs plain": times["plain"] / times["ours"],
            "decoding ms": decoding * 1e3,
            "detection ms": detection * 1e3,
        }

    export(checkpoint, folder / "model.onnx")
    resting = onnxruntime.SessionOptions()
    resting.add_session_config_entry("session.force_spinning_stop", "1")  # or it would slow the next in turn
    session, crop = onnxruntime.InferenceSession(folder / "model.onnx", resting), torch.rand(1, 3, 224, 224)
    jobs = {"plain": partial(plain_model, crop), "ours": partial(detector.model, crop)}
    times = race(jobs | {"onnxruntime, fp32": partial(session.run, None, {"images": crop.numpy()})}, CPU, burst=0.3)
    for label, time in times.items():
        yield {"job": "model alone, one crop", "run": label, "ms": time * 1e3, "vs plain": times["plain"] / time}


if __name__ == "__main__":
    parser = options(__doc__)
    parser.add_argument("--images", type=int, default=1000, help="in the folder; 0 times preparation only")
    given = parser.parse_args()
    given.device = CPU
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as scratch:
        rows = list(preparation(Path(scratch), MTCNN()))
        rows += prediction(Path(scratch), MTCNN(), given.images) if given.images else []
    start = partial(subprocess.run, [sys.executable, "-m", "fas", "--help"], stdout=subprocess.DEVNULL, check=True)
    publish("media", [*rows, {"job": "fas --help", "run": "ours", "ms": race({"": start}, CPU)[""] * 1e3}], given)
