"""Runs the service of docs/serving.md, with that page's own code and command."""

import contextlib
import http.client
import json
import os
import re
import shlex
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from PIL import Image

import fas
from tests.media.samples import saved

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/serving.md").read_text()


@pytest.fixture
def port(tmp_path, exported):
    pytest.importorskip("flask")
    pytest.importorskip("gunicorn")
    (tmp_path / "service.py").write_text(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1])
    (tmp_path / "model.onnx").symlink_to(exported)
    (tmp_path / "torch.py").write_text("raise ImportError('the service must not need torch')")
    environment = os.environ | {"PYTHONPATH": str(ROOT), "HOME": str(tmp_path), "XDG_RUNTIME_DIR": str(tmp_path)}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = re.search(r"^gunicorn .*", PAGE, re.MULTILINE)[0]
        words = shlex.split(command.replace("127.0.0.1:8000", f"fd://{listener.fileno()}"))
        server = subprocess.Popen(
            [sys.executable, "-m", *words], cwd=tmp_path, env=environment, pass_fds=[listener.fileno()]
        )
        port = listener.getsockname()[1]
    try:
        yield port
    finally:
        server.terminate()
        server.wait(60)


def upload(port, content, field="file"):
    head = f'--edge\r\nContent-Disposition: form-data; name="{field}"; filename="selfie.jpg"\r\n\r\n'
    body = head.encode() + content + b"\r\n--edge--\r\n"
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        with contextlib.suppress(BrokenPipeError, ConnectionResetError):  # a refusal comes before all is sent
            connection.request("POST", "/check", body, {"Content-Type": "multipart/form-data; boundary=edge"})
        reply = connection.getresponse()
        return reply.status, json.load(reply)


def test_the_service_answers_concurrent_good_bad_and_oversized_uploads(port, recordings, exported):
    live = (recordings / "raw/live/0.png").read_bytes()
    spoof = (recordings / "raw/spoof/0.png").read_bytes()
    clip = (recordings / "raw/live/clip.mp4").read_bytes()
    detector = fas.load(exported)
    assert [detector.predict(content).verdict for content in (live, spoof, clip)] == ["bonafide", "attack", "bonafide"]
    cases = 3 * [
        (live, 200, "bonafide"),
        (spoof, 200, "attack"),
        (clip, 200, "bonafide"),
        (saved(Image.new("RGB", (320, 240), "beige"), "JPEG"), 200, "no_face"),
        (live[: len(live) // 2], 422, "error"),
        (clip[:-100], 422, "error"),
        (b"ffconcat version 1.0\nfile model.onnx\n", 422, "error"),
        (b"", 422, "error"),
        (live + bytes(20 * 2**20), 413, "error"),
    ]
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda case: upload(port, case[0]), cases))
    assert [(status, reply["verdict"]) for status, reply in replies] == [case[1:] for case in cases]
    for _, reply in replies:
        assert reply.keys() == {"verdict", "reason"}
        assert reply["reason"] or reply["verdict"] in ("bonafide", "attack")
    assert upload(port, live, field="other")[0] == 400
