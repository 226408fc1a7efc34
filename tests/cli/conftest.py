import pytest
from PIL import ImageEnhance

from tests.support import QUICK, fas_command, portrait, write_clip


def recaptured(image):
    return ImageEnhance.Color(image).enhance(0.1)


@pytest.fixture(scope="session")
def recordings(tmp_path_factory):
    """Raw frames and videos, in which attacks are pale, and a run that was trained on them through MTCNN."""
    folder = tmp_path_factory.mktemp("recordings")
    for name, change in (("live", lambda image: image), ("spoof", recaptured)):
        frames = [change(portrait().rotate(angle, translate=(angle, 0))) for angle in range(-6, 6, 2)]
        write_clip(folder / f"raw/{name}/clip.mp4", frames)
        for i, frame in enumerate(frames[:4]):
            frame.save(folder / f"raw/{name}/{i}.png")
    fas_command("train", folder / "raw", "--out", folder / "run", *QUICK, "--steps", 40)
    return folder
