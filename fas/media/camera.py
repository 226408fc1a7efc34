"""A camera's frames as they are filmed. Its driver hands out the oldest first, so a slow reader would lag."""

import queue
import threading
from collections.abc import Iterator

from PIL import Image

from fas.media.video import pictures


def fresh_frames(camera: str) -> Iterator[Image.Image]:
    """Each frame arrives after it is asked for. Those in between are dropped."""
    answers: queue.SimpleQueue[Image.Image | Exception | None] = queue.SimpleQueue()
    wanted, closed = threading.Event(), threading.Event()

    def read() -> None:
        try:
            for picture in pictures(camera, threads=1, camera=True):
                if closed.is_set():
                    return
                if wanted.is_set():
                    wanted.clear()
                    answers.put(picture())
            answers.put(None)
        except Exception as error:  # for the caller's thread to raise
            answers.put(error)

    reader = threading.Thread(target=read, daemon=True)
    wanted.set()
    reader.start()
    try:
        while (answer := answers.get()) is not None:
            if isinstance(answer, Exception):
                raise answer
            yield answer
            wanted.set()
    finally:
        closed.set()
        reader.join(1)  # so that the camera is free again, unless it has stalled
