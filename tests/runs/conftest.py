import pytest
from PIL import Image

import fas
from tests.support import QUICK, fas_command, portrait, recaptured, write_clip

WALL = Image.new("RGB", (256, 256), "beige")


def two_faces():
    """A live face, and a smaller attack beside it."""
    frame = Image.new("RGB", (512, 256), "grey")
    frame.paste(portrait())
    frame.paste(recaptured(portrait()).resize((160, 160)), (300, 40))
    return frame


@pytest.fixture(scope="session")
def recordings(tmp_path_factory):
    """Raw frames and videos, in which attacks are pale, and a run that was trained on them through the detector."""
    folder = tmp_path_factory.mktemp("recordings")
    for name, change in (("live", lambda image: image), ("spoof", recaptured)):
        frames = [change(portrait().rotate(angle, translate=(angle, 0))) for angle in range(-6, 6, 2)]
        write_clip(folder / f"raw/{name}/clip.mp4", frames)
        for i, frame in enumerate(frames[:4]):
            frame.save(folder / f"raw/{name}/{i}.png")
    fas_command("train", folder / "raw", "--out", folder / "run", *QUICK, "--steps", 40)
    return folder


@pytest.fixture(scope="session")
def exported(recordings):
    return fas.export(recordings / "run", recordings / "model.onnx").path


@pytest.fixture(scope="session", params=["run", "file"])
def model_path(request, recordings):
    """Whatever holds for a run holds for its exported file."""
    return recordings / "run" if request.param == "run" else request.getfixturevalue("exported")


@pytest.fixture(scope="session")
def detector(model_path):
    return fas.load(model_path)
