"""Turns files into encoded face crops, in worker processes. Nothing here writes."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from PIL import Image

from fas.data.samples import Sample
from fas.errors import FasError
from fas.faces.crops import cut, find_faces, given_box, load_detector
from fas.media.stills import is_video, read_image
from fas.media.video import spaced_frames
from fas.settings.crop import CropSettings


@dataclass
class Outcome:
    """What became of one file."""

    frames: list[int]  # that have a crop; 0 for a still image
    faceless: list[int]
    redetected: int = 0  # frames whose given box was unusable
    error: str = ""


class Cropper:
    """The work for each file, as a map-style data set, so that torch's worker processes can share it out."""

    def __init__(self, samples: list[Sample], settings: CropSettings, threads: int) -> None:
        self.samples, self.settings, self.threads = samples, settings, threads

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Outcome, list[bytes]]:
        sample, outcome = self.samples[index], Outcome([], [])
        crops: list[bytes] = []
        try:
            for item in self._frames(sample.path):
                if item is None:
                    outcome, crops = Outcome([], []), []
                elif crop := self._crop(item[1], sample.box, outcome):
                    outcome.frames.append(item[0])
                    crops.append(crop)
                else:
                    outcome.faceless.append(item[0])
        except FasError as error:
            return Outcome([], [], error=str(error)), []
        return outcome, crops

    def _frames(self, path: str) -> Iterator[tuple[int, Image.Image] | None]:
        return (
            spaced_frames(path, self.settings.frames, self.threads) if is_video(path) else iter([(0, read_image(path))])
        )

    def _crop(self, image: Image.Image, source: str, outcome: Outcome) -> bytes | None:
        box = given_box(image, source) if source else None
        if not box:
            outcome.redetected += bool(source)
            box = next(iter(find_faces(image, self.settings)), None)
        if not box:
            return None
        cut(image, box, self.settings).save(encoded := io.BytesIO(), "PNG", compress_level=1, icc_profile=None)
        return encoded.getvalue()


def crop_files(samples: list[Sample], settings: CropSettings, workers: int) -> Iterator[tuple[Outcome, list[bytes]]]:
    import torch

    workers = min(workers, len(samples))
    load_detector(settings)
    cropper: Any = Cropper(samples, settings, threads=1 if workers > 1 else 0)
    return iter(
        torch.utils.data.DataLoader(
            cropper,
            batch_size=None,
            num_workers=workers if workers > 1 else 0,
            collate_fn=tuple,
            prefetch_factor=8 if workers > 1 else None,
            generator=torch.Generator(),
        )
    )
