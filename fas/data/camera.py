"""A camera's newest frame. Its driver hands out the oldest first, so a slow reader would judge the past."""

import queue
import threading
from collections.abc import Iterator
from contextlib import suppress

from PIL import Image

from fas.data.video import all_frames


def newest_frames(camera: str) -> Iterator[Image.Image]:
    """Frames that arrive while the caller is busy are dropped, all but the last."""
    newest: queue.Queue[Image.Image | Exception | None] = queue.Queue(1)
    closed = threading.Event()

    def read() -> None:
        try:
            for _, image in all_frames(camera, camera=True):
                if closed.is_set():
                    return
                with suppress(queue.Empty):
                    newest.get_nowait()
                newest.put(image)
            newest.put(None)
        except Exception as error:  # for the caller's thread to raise
            newest.put(error)

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    try:
        while (item := newest.get()) is not None:
            if isinstance(item, Exception):
                raise item
            yield item
    finally:
        closed.set()
        reader.join(1)  # so that the camera is free again, unless it has stalled
