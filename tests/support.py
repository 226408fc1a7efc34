"""Small data, small models and the command line, for tests."""

import contextlib
import functools
import importlib.util
import io
import json
import subprocess
import sys
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance

TINY = {"backbone": "test_vit", "pretrained": False, "depth": 2, "image_size": 32}
TINY_FLAGS = ["--backbone", "test_vit", "--no-pretrained", "--depth", "2", "--image-size", "32", "--device", "cpu"]
# `make gpu-check` takes the Python that is there.
needs_clip = pytest.mark.skipif(not importlib.util.find_spec("open_clip"), reason="needs open_clip")
FORMAT_1 = Path(__file__).parent / "fixtures/format-1"
QUICK = [*TINY_FLAGS, "--recipe", "paper", "--batch-size", "12", "--lr", "3e-3", "--precision", "fp32"]


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def fas_command(*arguments, status=0):
    """Runs `fas` in this process."""
    from fas.cli import main

    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        try:
            found = main(list(map(str, arguments)))
        except SystemExit as stop:
            found = stop.code
    assert found == status, err.getvalue()
    return Outcome(found, out.getvalue(), err.getvalue())


def refused(*arguments):
    return fas_command(*arguments, status=1).err


def fas_process(*arguments, launcher=(), **options):
    command = [sys.executable, *launcher, "-m", "fas", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def pattern(attack, seed, side=32):
    """Stands in for a face crop. Attacks are bluer and striped."""
    pixels = np.random.default_rng(seed).integers(60, 160, (side, side, 3))
    if attack:
        pixels[::2, :, 2] += 80
    return Image.fromarray(pixels.astype(np.uint8))


def write_dataset(folder, domains="abc", subjects=5, frames=2):
    """Each subject of each domain has a live, a print and a replay video. Returns the manifest."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = ["path,label,domain,video,subject,attack_type"]
    for domain in domains:
        for subject in range(subjects):
            for kind in ("", "print", "replay"):
                for frame in range(frames):
                    video = f"{subject}-{kind or 'live'}"
                    pattern(kind, [ord(domain), len(rows)]).save(folder / (name := f"{domain}-{video}-{frame}.png"))
                    rows.append(f"{name},{'attack' if kind else 'bonafide'},{domain},{video},{domain}{subject},{kind}")
    (folder / "list.csv").write_text("\n".join(rows) + "\n")
    return folder / "list.csv"


@functools.cache
def portrait():
    """scikit-image's astronaut, 256 pixels square, with the face at about (85, 60) to (165, 175)."""
    from skimage import data

    image = Image.fromarray(data.astronaut()).crop((100, 0, 356, 256))
    image.paste("grey", (0, 190, 256, 256))  # MTCNN sometimes sees a second face in the collar
    return image


def recaptured(image):
    return ImageEnhance.Color(image).enhance(0.1)


def write_clip(path, images, rotation=0, codec=None, mirrored=False, pixel_shape=1, **options):
    """`rotation` is the tag: how far counterclockwise a player must turn the stored frames, before it mirrors them."""
    import av

    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(f"file:{path}", "w", options={"movflags": "faststart"} if path.suffix == ".mp4" else {}) as container:
        codec = codec or ("mpeg4" if path.suffix == ".avi" else "libx264")
        stream = container.add_stream(codec, 25, options=({"crf": "10"} if codec == "libx264" else {}) | options)
        stream.cctx.width, stream.cctx.height = images[0].size
        stream.cctx.sample_aspect_ratio = Fraction(pixel_shape)
        if rotation or mirrored:
            stream.set_display_rotation(rotation, hflip=mirrored)
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())
    return path


def awaken(model, size=0.03):
    """Adapters start at zero, where most faults are invisible."""
    generator = torch.Generator().manual_seed(5)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += size * torch.randn(parameter.shape, generator=generator).to(parameter.device)
    return model


def stored(run, name="model.safetensors"):
    from fas.runs.folder import read_tensors

    return read_tensors(run / name)


def assert_same_run(first, second, names=("model.safetensors", "state.safetensors")):
    for name in names:
        torch.testing.assert_close(stored(first, name)[0], stored(second, name)[0], rtol=0, atol=0)
    assert stored(first)[1]["threshold"] == stored(second)[1]["threshold"]
