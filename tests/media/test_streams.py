import contextlib
import itertools
import threading
from types import SimpleNamespace

import av
import pytest

from fas import FasError
from fas.media import streams
from fas.media.streams import live_frames
from tests.media.samples import encode, number_shown, numbered
from tests.media.servers import Mjpeg, Rtsp, serving

PICTURES = numbered(3)


@pytest.fixture(autouse=True)
def quick_and_direct(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(streams, "TIMEOUT", 1)
    monkeypatch.setattr(streams, "_PAUSE", 0.01)


@pytest.mark.parametrize("protocol", [Mjpeg, Rtsp])
def test_a_stream_survives_a_drop_a_refusal_and_a_stall(protocol):
    sessions = [
        ([PICTURES[0]] * 30, "drop"),
        ([], "drop"),
        ([PICTURES[1]] * 30, "stall"),
        (itertools.repeat(PICTURES[2]), "drop"),
    ]
    seen = []
    with serving(protocol, *sessions) as address, contextlib.closing(live_frames(address, stream=True)) as frames:
        while 2 not in seen:
            seen.append(number_shown(next(frames).picture))
    assert [number for number, _ in itertools.groupby(seen)] == [0, 1, 2]


@pytest.mark.filterwarnings("error:The demuxer did not use")
@pytest.mark.parametrize("protocol", [Mjpeg, Rtsp])
def test_a_stream_that_stays_away_is_named_without_its_password(protocol):
    with serving(protocol, ([PICTURES[0]] * 30, "drop")) as address:
        secret = address.replace("://", "://admin:hunter2@") + "?key=hunter2"
        with pytest.raises(FasError, match=r"127\.0\.0\.1.*did not come back") as caught:
            list(live_frames(secret, stream=True, patience=0.2))
        assert "hunter2" not in str(caught.value)
        with pytest.raises(FasError, match=r"cannot read .*127\.0\.0\.1"):  # at once, since it never gave a frame
            next(live_frames(address, stream=True, patience=3600))


@pytest.mark.parametrize(
    ("address", "name"),
    [
        ("rtsp://admin:hun@ter2@camera:554/live", "rtsp://camera:554"),
        ("rtsp://camera/user=admin&password=hunter2", "rtsp://camera"),
        ("http://camera/video?user=me@home&password=hunter2", "http://..."),
    ],
)
def test_no_message_shows_a_password(address, name):
    with pytest.raises(FasError) as caught:
        live_frames(address)  # refused without connecting
    assert str(caught.value).startswith(f"{name} is no camera")


def test_a_redirect_is_not_followed():
    class Redirecting(Mjpeg):
        def greet(self):
            self.request_head()
            self.wfile.write(f"HTTP/1.0 302 Found\r\nLocation: {elsewhere}\r\n\r\n".encode())

    with (
        serving(Mjpeg, (itertools.repeat(PICTURES[0]), "drop")) as elsewhere,
        serving(Redirecting, (PICTURES, "drop")) as address,
        pytest.raises(FasError, match="cannot read"),
    ):
        next(live_frames(address, stream=True))


def test_an_address_must_be_named_as_a_stream(tmp_path):
    with serving(Mjpeg) as address, pytest.raises(FasError, match="only if named as a stream"):
        live_frames(address)
    with pytest.raises(FasError, match="must start with rtsp"):
        live_frames(f"file://{tmp_path}/a.mp4", stream=True)
    with pytest.raises(FasError, match=r"cannot read .*video9"):
        next(live_frames(str(tmp_path / "video9")))


def test_a_slow_reader_gets_no_stale_frame_of_a_camera(monkeypatch):
    filmed, unplugged, gone = threading.Event(), threading.Event(), threading.Event()

    def shots(_):
        yield from (lambda name=name: name for name in ("first", "stale", "staler"))
        filmed.set()
        while not unplugged.wait(0.001):
            yield lambda: "fresh"
        yield lambda: "stale"
        gone.set()
        raise FasError("unplugged")

    monkeypatch.setattr(streams, "_camera_shots", shots)
    feed = live_frames("/dev/video0")
    assert next(feed).picture == "first"
    assert filmed.wait(30)
    assert next(feed).picture == "fresh"
    unplugged.set()
    assert gone.wait(30)
    with pytest.raises(FasError, match="unplugged"):
        next(feed)


def test_an_empty_packet_does_not_end_the_stream(tmp_path):
    with av.open(encode(tmp_path / "a.avi", numbered(6), "mpeg4")) as container:
        packets = list(container.demux())
        spoiled = SimpleNamespace(streams=container.streams, demux=lambda _: [*packets[:3], packets[-1], *packets[3:]])
        assert [number_shown(shot()) for shot in streams._shots(spoiled, "camera")] == list(range(6))
