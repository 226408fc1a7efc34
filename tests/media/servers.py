"""Cameras on 127.0.0.1, that send MJPEG over HTTP or H.264 over RTSP, and misbehave on request."""

import contextlib
import re
import socketserver
import struct
import threading
from fractions import Fraction

import av

from tests.media.samples import saved


class _Connection(socketserver.StreamRequestHandler):
    def handle(self):
        pictures, ending = next(self.server.sessions, ([], "drop"))
        with contextlib.suppress(ConnectionError):
            if pictures:
                self.greet()
            for number, picture in enumerate(pictures):
                self.send(number, picture)
                if self.server.stopped.wait(0.01):
                    return
            if ending == "stall":
                self.server.stopped.wait()

    def request_head(self):
        return b"".join(iter(lambda: self.rfile.readline().strip(b"\r\n") + b"\n", b"\n")).decode()


class Mjpeg(_Connection):
    scheme = "http"

    def greet(self):
        self.request_head()
        self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: multipart/x-mixed-replace; boundary=frame\r\n\r\n")

    def send(self, number, picture):
        jpeg = saved(picture, "JPEG")
        self.wfile.write(b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%b\r\n" % (len(jpeg), jpeg))


class Rtsp(_Connection):
    """RTP inside the RTSP connection, with one unit of H.264 in each packet."""

    scheme = "rtsp"
    description = "v=0\r\ns=camera\r\nt=0 0\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\na=control:video\r\n"

    def greet(self):
        self.encoder = None
        self.sent = 0
        while head := self.request_head():
            body = self.description if head.startswith("DESCRIBE") else ""
            lines = ["RTSP/1.0 200 OK", re.search(r"CSeq: \d+", head)[0], f"Content-Length: {len(body)}"]
            if head.startswith("SETUP"):
                lines += ["Session: 1", "Transport: RTP/AVP/TCP;unicast;interleaved=0-1"]
            self.wfile.write("\r\n".join([*lines, "", body]).encode())
            if head.startswith("PLAY"):
                return

    def send(self, number, picture):
        if self.encoder is None:
            self.encoder = av.CodecContext.create("libx264", "w")
            self.encoder.width, self.encoder.height = picture.size
            self.encoder.pix_fmt = "yuv420p"
            self.encoder.time_base = Fraction(1, 25)
            self.encoder.options = {"tune": "zerolatency", "preset": "ultrafast", "x264-params": "slice-max-size=1400"}
        (packet,) = self.encoder.encode(av.VideoFrame.from_image(picture))
        units = re.split(b"\0?\0\0\1", bytes(packet))[1:]
        for place, unit in enumerate(units, 1):
            ends_frame = 0x80 * (place == len(units))
            rtp = struct.pack(">BBHII", 0x80, 96 | ends_frame, self.sent % 2**16, 3600 * number, 1) + unit
            self.wfile.write(b"$\0" + struct.pack(">H", len(rtp)) + rtp)
            self.sent += 1


@contextlib.contextmanager
def serving(protocol, *sessions):
    """Yields an address. Each connection gets the next session: its pictures, and then a "drop" or a "stall"."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), protocol) as server:
        server.sessions = iter(sessions)
        server.stopped = threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"{protocol.scheme}://127.0.0.1:{server.server_address[1]}/camera"
        finally:
            server.stopped.set()
            server.shutdown()
