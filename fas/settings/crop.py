"""How frames become face crops, and how the crops' scores become one verdict."""

from dataclasses import dataclass
from typing import Literal

from fas.settings.fields import Checked, within

View = Literal["face", "context"]
VIEWS: tuple[View, ...] = ("face", "context")


@dataclass(frozen=True)
class CropSettings(Checked):
    """How a frame becomes a face crop. A run carries them, and crops new frames alike."""

    detector: Literal["mtcnn-v2", "mtcnn", "none"] = "mtcnn-v2"
    """mtcnn is the published cascade. With none, the images are taken to be face crops already."""
    margin: float = within(0, 2, 0.0)
    """Added on each side of the face's box, as a share of its size."""
    context: float = within(0, 5, 2.4)
    """Side of the square that shows a face with its surroundings, in face boxes. With 0 there is none."""
    size: int = within(16, 1024, 224)
    """Side of a crop in pixels."""
    min_face: float = within(0.01, 0.5, 0.075)
    """The smallest face to look for, as a share of the frame's shorter side."""
    frames: int = within(1, 100_000, 10)
    """Evenly spaced frames to keep from each video."""

    @property
    def has_context(self) -> bool:
        """Without it, every view of a face is its tight crop."""
        return self.context > 0 and self.detector != "none"


@dataclass(frozen=True)
class DecisionSettings(Checked):
    """How the scores of faces become a file's score. A run carries them, for every command alike."""

    faces: Literal["most-suspect", "largest"] = "most-suspect"
    """Which of a frame's faces decides."""
    clip: Literal["fifth", "mean"] = "fifth"
    """A clip's score: the one that its most suspect fifth of frames reach, or the mean."""
    close_up: float = within(0, 5, 0.0)
    """A face with less room than this, in face boxes, is a close-up: the edge of a screen could be out of view."""
    close_up_penalty: float = within(0, 100, 0.0)
    """Added to a close-up's attack logit."""
    least_room: float = within(0, 5, 0.0)
    """With less room than this there is no score, and the person is asked to move back."""
