"""Time and memory of every command as a whole process, on an input of a usual size and on ten times that.

The model has two narrow blocks and the images are 32 pixels wide, so that all the other work shows.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from media import frames
from PIL import Image, ImageChops
from report import Row, options, publish

from fas.media.clips import Frame
from fas.media.writing import write_clip

# The child reports its own peak, since one read from outside would start at this process's.
PEAK = "import re, sys; print(re.search(r'VmHWM:\\s+(\\d+)', open('/proc/self/status').read())[1])"
COMMAND = "import sys, fas.cli; assert fas.cli.main(sys.argv[1:]) == 0"
SPLIT = """import sys, pathlib
from fas.data import manifest, splits
splits.split_source(manifest.read_manifest(pathlib.Path(sys.argv[1])), 0.2, 0)"""
SMALL_MODEL = "--backbone", "test_vit", "--no-pretrained", "--depth", 2, "--image-size", 32, "--steps", 10


def process(job: str, size: int, code: str, *arguments: object) -> Row:
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-c", f"{code}\n{PEAK}", *map(str, arguments)], capture_output=True)
    if done.returncode:
        raise SystemExit(f"{job}: {done.stderr.decode()}")
    return {"job": job, "size": size, "s": time.perf_counter() - start, "peak MiB": int(done.stdout.split()[-1]) / 1024}


def table(path: Path, rows: int) -> Path:
    """A manifest and a score file in one: four domains, and subjects with six videos of ten frames."""
    with path.open("w") as file:
        file.write("path,label,domain,video,subject,attack_type,score\n")
        for i, value in enumerate(np.random.default_rng(0).random(rows).tolist()):
            label, kind = ("attack", f"type{i // 10 % 7}") if i // 10 % 3 else ("bonafide", "")
            file.write(f"frames/{i}.png,{label},d{i // 60 % 4},v{i // 10},s{i // 60},{kind},{value}\n")
    return path


def tables(folder: Path, rows: int) -> Iterator[Row]:
    for count in (100_000, 1_000_000):
        path = table(folder / "table.csv", count)
        for level in ("frame", "video"):
            yield process(f"metrics by {level}, scores", count, COMMAND, "metrics", path, "--level", level)
    for count in (rows, 10 * rows):
        yield process("read and split a manifest, rows", count, SPLIT, table(folder / "table.csv", count))


def pipeline(folder: Path, count: int) -> Iterator[Row]:
    (folder / "frames").mkdir(parents=True)
    for i, pixels in enumerate(np.random.default_rng(0).integers(256, size=(count, 32, 32, 3), dtype=np.uint8)):
        Image.fromarray(pixels).save(folder / f"frames/{i}.png", compress_level=0)
    manifest, data, run = table(folder / "list.csv", count), folder / "data", folder / "run"
    for arguments in (
        ("prepare", manifest, "--out", data, "--cropped", "--crop.size", 32),
        ("check", data),
        ("train", data, "--out", run, "--target", "d0", *SMALL_MODEL),
        ("evaluate", run, data, "--level", "frame", "--scores", folder / "scores.csv"),
        ("calibrate", run, data, "--apcer", 0.5),
        ("adapt", run, data, "--out", folder / "adapted", "--steps", 10),
        ("protocol", "leave-one-domain-out", data, "--out", folder / "protocol", *SMALL_MODEL, "--validate-every", 10),
        ("report", run),
        ("predict", run, folder / "frames"),
    ):
        yield process(f"{arguments[0]}, images", count, COMMAND, *arguments)


def videos(folder: Path) -> Iterator[Row]:
    pictures = list(frames(320, 240, 30))
    for count in (20, 200):
        (clips := folder / f"clips-{count}/live").mkdir(parents=True)
        for i in range(count):  # each one differs, since equal files are cropped once
            marked = [ImageChops.offset(picture, i % 20, i // 20) for picture in pictures]
            write_clip(clips / f"{i}.mp4", (Frame(n, n / 30, 1 / 30, picture) for n, picture in enumerate(marked)))
        yield process("prepare, videos", count, COMMAND, "prepare", clips.parent, "--out", folder / f"out-{count}")


if __name__ == "__main__":
    parser = options(__doc__)
    parser.add_argument("--rows", type=int, default=600_000, help="of the smaller manifest; CelebA-Spoof has this many")
    parser.add_argument("--images", type=int, default=6000, help="of the smaller data set")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        rows = [*pipeline(root / "small", given.images), *pipeline(root / "large", 10 * given.images)]
        rows += [*videos(root), *tables(root, given.rows), process("doctor", 1, COMMAND, "doctor")]
        rows.append(process("export", 1, COMMAND, "export", root / "small/run", root / "model.onnx"))
    publish("commands", rows, given)
