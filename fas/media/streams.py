"""Live frames of a camera or a network stream."""

import time
from collections.abc import Iterator

from fas.media.camera import fresh_frames
from fas.media.clips import Frame


def live_frames(address: str, *, stream: bool = False, patience: float = 30) -> Iterator[Frame]:
    start = time.monotonic()
    for number, picture in enumerate(fresh_frames(address)):
        yield Frame(number, time.monotonic() - start, 0, picture)
