"""Animated GIF, WebP, PNG and AVIF: clips, though they are named like stills."""

import itertools
from collections.abc import Iterator

from PIL import Image

from fas.errors import FasError
from fas.media.clips import Clip, Timeline, require_within_limits
from fas.media.origins import Origin, unreadable
from fas.media.pictures import as_shown
from fas.media.stills import DECODING_ERRORS, decoding, open_image, stated_tags

MAX_TOTAL_PIXELS = 2 * 10**9  # each frame is drawn on the whole canvas, however few bytes it has

_GIF_END = b";"


def is_animation(origin: Origin, kind: str) -> bool:
    if kind not in ("GIF", "WEBP", "PNG", "AVIF"):
        return False
    try:
        with origin.open() as file, decoding(origin.name):
            image = open_image(file, kind)
            if kind == "GIF" and "loop" in image.info and _gif_is_cut(origin):  # perhaps just after its first frame
                return True
            return getattr(image, "is_animated", False)
    except FasError:  # reading it as a still mends it, or says what is wrong
        return False


def _gif_is_cut(origin: Origin) -> bool:
    return not origin.read().rstrip(b"\0\r\n").endswith(b"\0" + _GIF_END)


class Animation(Clip):
    def __init__(self, origin: Origin, kind: str) -> None:
        super().__init__(origin.name)
        self._origin = origin
        self._kind = kind
        milliseconds = [image.info.get("duration", 0) for image in self._images()]
        if not milliseconds:
            raise unreadable(self.name, "no frame decodes")
        # Browsers show a frame of 10 ms or less for 100.
        self.timeline = Timeline(duration / 1000 if duration > 10 else 0.1 for duration in milliseconds)

    def _pictures(self, numbers: list[int]) -> Iterator[tuple[int, Image.Image]]:
        wanted = set(numbers)
        with decoding(self.name):
            tags = stated_tags(self._origin, self._kind)
            for number, image in zip(range(numbers[-1] + 1), self._images(), strict=False):
                if number in wanted:
                    yield number, as_shown(image.copy(), *tags)

    def _images(self) -> Iterator[Image.Image]:
        """One image, redrawn for each frame."""
        with self._origin.open() as file, decoding(self.name):
            image = open_image(file, self._kind)
            first = int(image.info.get("default_image", False))  # an APNG's picture for viewers that cannot animate
            is_gif = self._kind == "GIF"  # which does not state its length
            for number in itertools.count() if is_gif else range(first, getattr(image, "n_frames", 0)):
                pixels = image.width * image.height
                require_within_limits(self.name, pixels, number)
                if pixels * number > MAX_TOTAL_PIXELS:
                    raise FasError(f"{self.name} is past the limit of {MAX_TOTAL_PIXELS:,} pixels in all its frames")
                try:
                    image.seek(number)
                    image.load()
                except DECODING_ERRORS as error:
                    if not is_gif or not isinstance(error, EOFError) or _gif_is_cut(self._origin):
                        self.damage = f"it is cut short or damaged after {number - first:,} frames"
                    return
                yield image
