"""Which frames of a clip are looked at. Preparation and prediction share this."""

from collections.abc import Callable, Sequence
from typing import Protocol

from PIL import Image

from fas.media.clips import Clip, Frame, RetractedError
from fas.threads import prefetched


class HasFaces(Protocol):
    @property
    def faces(self) -> Sequence[object]: ...


def sample_clip[Seen: HasFaces](
    clip: Clip, count: int, look: Callable[[Image.Image], Seen], workers: int = 0
) -> list[tuple[int, Seen]]:
    """A frame's number, and what `look` saw in it, for each of `count` equal parts of a clip.

    Where the middle of a part shows no face, other frames of that part are tried. A frame that stays on the
    screen for several parts comes once for each. `workers` threads look at the middles while the next ones decode.
    """

    def look_at_middle(frame: Frame) -> tuple[int, tuple[int, Seen]]:
        return frame.part, (frame.number, look(frame.picture))

    try:
        parts = dict(prefetched(look_at_middle, clip.spaced(count, hasty=True), workers))
    except RetractedError:
        parts = dict(prefetched(look_at_middle, clip.spaced(count), workers))
    faceless = {part for part, (_, seen) in parts.items() if not seen.faces}
    for frame in clip.second_look(count, sorted(faceless)):
        if frame.part in faceless and (seen := look(frame.picture)).faces:
            parts[frame.part] = frame.number, seen
            faceless.remove(frame.part)
    return [parts[part] for part in sorted(parts)]
