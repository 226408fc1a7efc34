"""Brings colours to sRGB, from an ICC profile or from the code points of ITU-T H.273 that videos and HEIF carry."""

import io
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import Image

Curve = Callable[[np.ndarray], np.ndarray]

# x and y of white, red, green and blue. The primaries of standard-definition video pass for BT.709's, as in players.
BT709 = (0.3127, 0.329, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06)
_WIDE_PRIMARIES = {
    9: (0.3127, 0.329, 0.708, 0.292, 0.17, 0.797, 0.131, 0.046),  # BT.2020
    11: (0.314, 0.351, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06),  # DCI-P3
    12: (0.3127, 0.329, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06),  # Display P3
}
_LINEAR, _SRGB, _PQ, _HLG = 8, 13, 16, 18

_WHITE = 203  # cd/m2: where BT.2408 puts the white of an ordinary picture within an HDR one
_HLG_PEAK = 1000  # cd/m2, with a system gamma of 1.2
_KNEE = 0.5  # of white. Light below it is never compressed
_STEPS = 4095  # of the table from the square root of light to bytes
_ROWS = 32  # at a time, to stay in the cache


def srgb_light(signal: np.ndarray) -> np.ndarray:
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def video_light(signal: np.ndarray) -> np.ndarray:
    """BT.1886. An HDR clip is encoded for it, so as to give the bytes that an ordinary clip of the scene gives."""
    return signal**2.4


def _pq_light(signal: np.ndarray) -> np.ndarray:
    root = signal ** (1 / 78.84375)
    return 10_000 / _WHITE * (np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125)


def _hlg_scene_light(signal: np.ndarray) -> np.ndarray:
    return np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)


@dataclass(frozen=True)
class Encoding:
    """What a picture's numbers mean. `light` takes signals from 0 to 1, and gives 1 for white."""

    primaries: tuple[float, ...]
    light: Curve
    display: Curve = srgb_light  # that of the display for which it is converted


def encoding_of(primaries: int, transfer: int, ordinary: Curve = srgb_light) -> Encoding | None:
    """None where the numbers can be shown as they are."""
    special: dict[int, Curve] = {_LINEAR: np.asarray, _PQ: _pq_light, _HLG: _hlg_scene_light}
    if transfer in special:
        unstated = primaries == 2 and transfer != _LINEAR  # HDR is BT.2020 unless it says otherwise
        return Encoding(_WIDE_PRIMARIES.get(9 if unstated else primaries, BT709), special[transfer], ordinary)
    if primaries in _WIDE_PRIMARIES:
        curve = srgb_light if transfer == _SRGB else ordinary
        return Encoding(_WIDE_PRIMARIES[primaries], curve, curve)
    return None


def from_encoding(pixels: np.ndarray, encoding: Encoding) -> Image.Image:
    """[H, W, 3] of 8 or 16 bits, as bytes for a display with BT.709's primaries.

    FFmpeg can do this too, but spends seconds on its tables for each clip.
    """
    table = encoding.light(np.linspace(0, 1, np.iinfo(pixels.dtype).max + 1)).astype(np.float32)
    to_xyz = _to_xyz(encoding.primaries)
    # Scaling by the two whites' ratio makes the picture's white the display's.
    adapted = to_xyz * (_to_xyz(BT709).sum(1) / to_xyz.sum(1))[:, None]
    mixing = np.linalg.solve(_to_xyz(BT709), adapted).astype(np.float32)
    luminance = to_xyz[1:2].astype(np.float32)

    def light_of(rows: np.ndarray) -> np.ndarray:
        light = table.take(np.moveaxis(rows, -1, 0))
        if encoding.light is _hlg_scene_light:
            light *= _HLG_PEAK / _WHITE * _mixed(luminance, light) ** 0.2
        return _mixed(mixing, light)

    peak = 1.0
    if encoding.light in (_pq_light, _hlg_scene_light):
        peak = max(1.0, float(np.quantile(light_of(pixels[::8, ::8]).max(0), 0.99)))
    shown = _compressed(peak * np.linspace(0, 1, _STEPS + 1) ** 2, peak)
    to_byte = np.searchsorted(encoding.display((np.arange(255) + 0.5) / 255), shown).astype(np.uint8)

    planes = np.empty((3, *pixels.shape[:2]), np.uint8)
    for top in range(0, len(pixels), _ROWS):
        roots = np.sqrt(light_of(pixels[top : top + _ROWS]).clip(0, peak))
        planes[:, top : top + _ROWS] = to_byte.take((roots * (_STEPS / peak**0.5) + 0.5).astype(np.int32))
    return Image.merge("RGB", [Image.fromarray(plane) for plane in planes])


def _mixed(matrix: np.ndarray, planes: np.ndarray) -> np.ndarray:
    """Not by BLAS, whose threads may not survive a fork."""
    return np.einsum("ij,jhw->ihw", matrix, planes)


def _to_xyz(primaries: tuple[float, ...]) -> np.ndarray:
    x, y = np.reshape(primaries, (4, 2)).T
    columns = np.stack([x, y, 1 - x - y])
    white = columns[:, 0] / y[0]
    return columns[:, 1:] * np.linalg.solve(columns[:, 1:], white)


def _compressed(light: np.ndarray, peak: float) -> np.ndarray:
    """Reinhard's curve above the knee, which brings `peak` to white. With a peak of 1 it changes nothing."""
    excess = np.maximum(light - _KNEE, 0) / (1 - _KNEE)
    most = (peak - _KNEE) / (1 - _KNEE)
    return np.minimum(light, _KNEE) + (1 - _KNEE) * excess * (1 + excess / most**2) / (1 + excess)


def from_profile(image: Image.Image, profile: bytes) -> Image.Image:
    """An L, RGB or CMYK image as RGB. Like a viewer, this ignores a profile that is broken or for another mode."""
    points = re.search(rb"cicp\0{4}(.)(.)", profile, re.DOTALL)  # how a profile says HDR
    if points and ord(points[2]) in (_PQ, _HLG) and (encoding := encoding_of(ord(points[1]), ord(points[2]))):
        return from_encoding(np.asarray(image.convert("RGB")), encoding)
    transform = _transform(profile, image.mode)
    return transform.apply(image) if transform else image.convert("RGB")


@lru_cache(maxsize=8)
def _transform(profile: bytes, mode: str) -> Any:
    """None also for the many profiles that are sRGB, so that such a picture keeps its exact bytes."""
    from PIL import ImageCms

    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    chart = Image.frombytes(mode, (256, 1), np.random.default_rng(0).bytes(256 * Image.getmodebands(mode)))
    change = np.asarray(transform.apply(chart), int) - np.asarray(chart.convert("RGB"))
    return transform if np.abs(change).mean() > 0.5 else None


def on_white(picture: Image.Image, alpha: Image.Image) -> Image.Image:
    """Whatever lies under a transparent pixel is hidden from a viewer, so it must be from the model too."""
    return Image.composite(picture, Image.new("RGB", picture.size, "white"), alpha)
