"""A decoded image as the upright 8-bit sRGB picture that a viewer shows."""

import struct

import numpy as np
from PIL import ExifTags, Image

from fas.media.colour import Encoding, from_encoding, from_profile, on_white
from fas.media.png import gamma_encoding

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def _orientation(image: Image.Image) -> int:
    """Like a viewer, and unlike ImageOps.exif_transpose, this does not give up a picture for a malformed tag."""
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except (OSError, SyntaxError, ValueError, struct.error):
        return 1


def upright_size(image: Image.Image) -> tuple[int, int]:
    return (image.height, image.width) if _orientation(image) in (5, 6, 7, 8) else image.size


def as_shown(image: Image.Image, encoding: Encoding | None = None, margins: bytes | None = None) -> Image.Image:
    """`image` is left as it is. What was applied is not in the result's tags, so nothing is applied twice."""
    image.load()
    turn = _UPRIGHT.get(_orientation(image))
    picture = cropped(_in_srgb(image, encoding), margins)
    if turn is not None:
        picture = picture.transpose(turn)
    if picture is not image:
        picture.info = {}
    return picture


def cropped(picture: Image.Image, margins: bytes | None, stretch: float = 1) -> Image.Image:
    """To a clean aperture, given as FFmpeg gives it. `stretch` is how much wider the picture was made since."""
    if not margins:
        return picture
    top, bottom, left, right = struct.unpack("<4I", margins)
    box = (round(left * stretch), top, picture.width - round(right * stretch), picture.height - bottom)
    return picture.crop(box) if box[0] < box[2] and box[1] < box[3] else picture


def _in_srgb(image: Image.Image, encoding: Encoding | None) -> Image.Image:
    profile = image.info.get("icc_profile")
    if not profile:
        encoding = encoding or gamma_encoding(image.info)
    picture, alpha = _colour_and_alpha(image)
    if encoding:
        picture = from_encoding(np.asarray(picture.convert("RGB")), encoding)
    elif isinstance(profile, bytes):
        picture = from_profile(picture, profile)
    elif picture.mode != "RGB":
        picture = picture.convert("RGB")
    return on_white(picture, alpha) if alpha else picture


def _colour_and_alpha(image: Image.Image) -> tuple[Image.Image, Image.Image | None]:
    """The colour is L, RGB or CMYK."""
    if image.mode == "F":
        raise ValueError("a floating-point image has no defined range; save it with 8 or 16 bits")
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow's own conversion would clip
        return Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8)), None
    if image.has_transparency_data:
        both = image.convert("LA" if image.mode in ("L", "LA", "La") else "RGBA")
        return both.convert(both.mode.removesuffix("A")), both.getchannel("A")
    return image if image.mode in ("L", "RGB", "CMYK") else image.convert("RGB"), None
