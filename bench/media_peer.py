"""The best script that a user could assemble around the model, with the exact shortcuts that fas takes.

OpenCV decodes a JPEG at the scale that fas does, and PyAV only the frames that the sampled ones need.
facenet-pytorch's MTCNN searches a small copy. Two frames are worked on at once, while the next ones decode.
"""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np
import torch
from facenet_pytorch import MTCNN
from PIL import Image
from runtimes import Network

from fas.media.clips import evenly_spaced

_REDUCED = {8: cv2.IMREAD_REDUCED_COLOR_8, 4: cv2.IMREAD_REDUCED_COLOR_4, 2: cv2.IMREAD_REDUCED_COLOR_2}
# facenet-pytorch's own weights are in torch's first format, which torch 2.16 loads only when told to trust it.
os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
_MTCNN = MTCNN(min_face_size=24)  # of 320 pixels: no smaller faces than fas looks for
_WORKERS = ThreadPoolExecutor(2, initializer=torch.set_num_threads, initargs=(1,))


def read_photo(path: Path) -> np.ndarray:
    shorter = min(Image.open(path).size)
    mode = next((mode for factor, mode in _REDUCED.items() if shorter // factor >= 720), cv2.IMREAD_COLOR)
    pixels: Any = cv2.imread(str(path), mode)
    return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)


def read_clip(path: Path, count: int, threads: int = 0) -> Iterator[np.ndarray]:
    """The same frames as ours, each decoded from the key frame before it."""
    with av.open(str(path)) as container:
        stream = container.streams.video[0]
        stream.cctx.thread_type, stream.cctx.thread_count = "AUTO", threads
        packets: list[Any] = [packet for packet in container.demux(stream) if packet.size]
        times = sorted(packet.pts for packet in packets)
        wanted = {times[number] for number in evenly_spaced(len(times), count)}
        needed: list[Any] = []
        group: list[Any] = []
        for packet in packets:
            group = [packet] if packet.is_keyframe else [*group, packet]
            if packet.pts in wanted:
                needed, group = needed + group, []
        for packet in [*needed, None]:
            stream.cctx.skip_frame = "NONREF" if packet is not None and packet.pts not in wanted else "DEFAULT"
            yield from (frame.to_ndarray(format="rgb24") for frame in stream.decode(packet) if frame.pts in wanted)


def cut_face(image: np.ndarray, boxes_wide: float, side: int) -> np.ndarray:
    scale = min(1, 320 / min(image.shape[:2]))
    box = _MTCNN.detect(cv2.resize(image, None, fx=scale, fy=scale))[0][0].astype(float) / scale
    centre, reach = (box[:2] + box[2:]) / 2, (box[2:] - box[:2]).max() * boxes_wide / 2
    left, top, right, bottom = np.concatenate([centre - reach, centre + reach]).clip(0).astype(int)
    return cv2.resize(image[top:bottom, left:right], (side, side), interpolation=cv2.INTER_AREA)


def write_crops(clip: Path, folder: Path, count: int, side: int) -> None:
    """In a worker process, which has one core."""
    for number, image in enumerate(read_clip(clip, count, threads=1)):
        cv2.imwrite(str(folder / f"{clip.stem}-{number}.png"), cut_face(image, 1, side))


@dataclass(frozen=True)
class Script:
    boxes_wide: float
    side: int
    frames: int  # of a clip

    def crops(self, path: Path) -> list[np.ndarray]:
        return self._each(path, self._crop)

    def judge(self, path: Path, network: Network, batched: bool = False) -> list[np.ndarray]:
        """The logits. `batched` gathers all crops for one call, as a run does. A file scores each as it comes."""
        if batched:
            return self.score(self.crops(path), network, batched)
        return self._each(path, lambda image: network(self._crop(image)))

    def score(self, crops: list[np.ndarray], network: Network, batched: bool = False) -> list[np.ndarray]:
        return [network(np.concatenate(crops))] if batched else list(_WORKERS.map(network, crops))

    def _crop(self, image: np.ndarray) -> np.ndarray:
        crop = cut_face(image, self.boxes_wide, self.side)
        return np.ascontiguousarray(crop.transpose(2, 0, 1)[None], np.float32) / 255

    def _each(self, path: Path, work: Callable[[np.ndarray], np.ndarray]) -> list[np.ndarray]:
        images = [read_photo(path)] if path.suffix == ".jpg" else read_clip(path, self.frames)
        return list(_WORKERS.map(work, images))


def in_openvino(file: Path, precision: str, hint: str) -> Network:
    """Threads can share it. With the hint THROUGHPUT their calls run side by side, and with LATENCY on all cores."""
    import openvino

    config = {"PERFORMANCE_HINT": hint} | ({"INFERENCE_PRECISION_HINT": "f32"} if precision == "fp32" else {})
    if hint == "THROUGHPUT":
        config["NUM_STREAMS"] = "2"
    compiled, own = openvino.Core().compile_model(file, "CPU", config), threading.local()

    def network(images: np.ndarray) -> Any:
        if not hasattr(own, "request"):
            own.request = compiled.create_infer_request()
        return own.request.infer(images, share_inputs=True)[0]

    return network
