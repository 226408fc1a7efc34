"""Which frames of a clip are looked at. Preparation and prediction share this."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

from PIL import Image

from fas.media.clips import Clip


class HasFaces(Protocol):
    @property
    def faces(self) -> Sequence[object]: ...


Seen = TypeVar("Seen", bound=HasFaces)


def sample_clip(clip: Clip, count: int, look: Callable[[Image.Image], Seen]) -> list[tuple[int, Seen]]:
    """A frame's number, and what `look` saw in it, for each of `count` equal parts of a clip.

    Where the middle of a part shows no face, other frames of that part are tried. A frame that stays on the
    screen for several parts comes once for each.
    """
    parts = {frame.part: (frame.number, look(frame.picture)) for frame in clip.spaced(count)}
    faceless = {part for part, (_, seen) in parts.items() if not seen.faces}
    for frame in clip.second_look(count, sorted(faceless)):
        if frame.part in faceless and (seen := look(frame.picture)).faces:
            parts[frame.part] = frame.number, seen
            faceless.remove(frame.part)
    return [parts[part] for part in sorted(parts)]
