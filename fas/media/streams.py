"""Live frames of a camera or a network stream. Both hand out the oldest first, so a slow reader would lag."""

import math
import queue
import re
import ssl
import threading
import time
from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import Any

import av
from PIL import Image

from fas.errors import FasError
from fas.media.clips import Frame
from fas.media.origins import unreadable
from fas.media.packets import is_whole, video_stream
from fas.media.rendering import Renderer
from fas.media.shortcut import is_flawed
from fas.media.videos import set_up_decoder

TIMEOUT = 5.0  # seconds of silence, after which a connection counts as dropped

_PAUSE = 0.25  # seconds between two tries to connect
_DEMUXERS = {"rtsp": "rtsp", "rtsps": "rtsp", "http": "mpjpeg", "https": "mpjpeg"}

Shot = Callable[[], Image.Image]  # a decoded frame, not yet converted
Shots = Generator[Shot | None, None, None]


def live_frames(address: str, *, stream: bool = False, patience: float = 30) -> Iterator[Frame]:
    """Each frame arrives after it is asked for. Those in between are dropped, and counted in the numbers.

    Args:
        address: a Video4Linux device or, with `stream`, an RTSP address or the HTTP address of an MJPEG stream.
        patience: for how many seconds to try again after a stream drops. One that never gave a frame fails at once.
    """
    scheme, separator, _ = address.partition("://")
    if stream and not (separator and scheme in _DEMUXERS):
        raise FasError("a stream's address must start with rtsp://, rtsps://, http:// or https://")
    if separator and not stream:
        raise FasError(f"{_without_secrets(address)} is no camera. An address is opened only if named as a stream")
    closed = threading.Event()
    return _freshest(_stream_shots(address, patience, closed) if stream else _camera_shots(address), closed)


def _without_secrets(address: str) -> str:
    """The scheme and the host. A camera's password may come before the host, in the path or in the query."""
    scheme, _, rest = address.partition("://")
    user, _, place = rest.rpartition("@")
    is_unclear = re.search("[/?#]", user)  # then that @ may be in a password after the host
    return f"{scheme}://{'...' if is_unclear else re.split('[/?#]', place)[0]}"


def _shots(container: Any, name: str) -> Shots:
    """None for a packet that gives no sound frame, so that the caller never waits long for its turn."""
    stream = video_stream(container, name)
    set_up_decoder(stream, threads=1)  # each further thread would hold a frame back
    renderer = Renderer(name, stream)
    for packet in filter(is_whole, container.demux(stream)):
        try:
            frames = [frame for frame in stream.decode(packet) if not is_flawed(frame)]
        except av.InvalidDataError:
            frames = []
        yield partial(renderer.picture, frames[-1]) if frames else None


def _camera_shots(device: str) -> Shots:
    try:
        with av.open(device, format="v4l2") as container:
            yield from _shots(container, device)
    except av.FFmpegError as error:
        raise unreadable(device, error) from None


def _connect(address: str) -> Any:
    """PyAV warns of each option that the protocol does not use."""
    scheme = address.partition("://")[0]
    options = {"protocol_whitelist": "http,https,tcp,tls", "analyzeduration": "200000"}  # microseconds
    if _DEMUXERS[scheme] == "rtsp":
        options |= {"rtsp_transport": "tcp", "allowed_media_types": "video"}  # TCP loses nothing and needs no open port
    else:
        options["max_redirects"] = "0"
    if scheme != "http":
        options["tls_verify"] = "1"
        if authorities := ssl.get_default_verify_paths().cafile:
            options["ca_file"] = authorities
    return av.open(address, format=_DEMUXERS[scheme], container_options=options, timeout=TIMEOUT)


def _stream_shots(address: str, patience: float, closed: threading.Event) -> Shots:
    name = _without_secrets(address)
    last_seen = -math.inf
    while not closed.is_set():
        reason = "it sends no frames"
        connected = time.monotonic()
        try:
            with _connect(address) as container:
                for shot in _shots(container, name):
                    if shot:
                        last_seen = time.monotonic()
                    elif time.monotonic() - max(last_seen, connected) > max(patience, TIMEOUT):
                        break
                    yield shot
        except av.FFmpegError as error:  # whose text holds the whole address
            reason = "it does not answer" if isinstance(error, av.ExitError) else error.strerror or reason
        if last_seen == -math.inf:
            raise unreadable(name, reason)
        if time.monotonic() - last_seen > patience:
            raise unreadable(name, f"it dropped, and did not come back within {patience:g} s ({reason})")
        closed.wait(_PAUSE)


def _freshest(shots: Shots, closed: threading.Event) -> Iterator[Frame]:
    answers: queue.SimpleQueue[Frame | Exception | None] = queue.SimpleQueue()
    wanted = threading.Event()
    start = time.monotonic()

    def read() -> None:
        number = 0
        try:
            for shot in shots:
                if closed.is_set():
                    break
                if shot and wanted.is_set():
                    wanted.clear()
                    answers.put(Frame(number, time.monotonic() - start, 0, shot()))
                number += bool(shot)
            answers.put(None)
        except Exception as error:  # for the caller's thread to raise
            answers.put(error)
        finally:
            shots.close()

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
