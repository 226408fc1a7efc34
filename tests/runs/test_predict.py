import io
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image

import fas
from fas.evaluation import read_scores
from fas.media.opening import open_media
from fas.runs.scoring import at_level
from tests.media.servers import Mjpeg, serving
from tests.runs.conftest import WALL, recaptured, two_faces
from tests.support import fas_command, portrait, refused, write_clip


def test_raw_frames_and_videos_score_as_in_evaluation(recordings, model_path, tmp_path):
    detector = fas.load(model_path, precision="fp32" if model_path.is_dir() else "auto")
    fas_command(
        "evaluate", recordings / "run", recordings / "raw", "--precision", "fp32", "--scores", tmp_path / "scores.csv"
    )
    evaluated = at_level(read_scores(tmp_path / "scores.csv"), "video", detector.rules)
    predictions = [detector.predict(source) for source in evaluated.column("source")]
    assert [p.score for p in predictions] == pytest.approx(evaluated.values, abs=1e-6 if model_path.is_dir() else 1e-4)
    assert [p.verdict for p in predictions] == ["bonafide"] * 5 + ["attack"] * 5


def test_one_picture_scores_alike_in_every_form(detector, tmp_path):
    pixels, exif = np.asarray(portrait()), Image.Exif()
    exif[0x0112] = 6
    portrait().rotate(90).convert("RGBA").save(tmp_path / "a.png", exif=exif)
    forms = [tmp_path / "a.png", str(tmp_path / "a.png"), Image.open(tmp_path / "a.png"), portrait(), pixels]
    forms += [(tmp_path / "a.png").read_bytes(), io.BytesIO((tmp_path / "a.png").read_bytes())]
    expected = detector.predict(pixels[..., ::-1], bgr=True)
    assert expected.verdict == "bonafide" and all(detector.predict(form) == expected for form in forms)
    with pytest.raises(fas.FasError, match="must be uint8"):
        detector.predict(pixels / 255)


def test_no_face_gives_no_verdict(detector, tmp_path):
    for source in (WALL, write_clip(tmp_path / "wall.mp4", [WALL] * 2)):
        found = detector.predict(source)
        assert (found.verdict, found.score, found.box) == ("no_face", None, None)
        assert (found.reason, found.frames_judged) == ("no face was found", 0)
    small = detector.predict(portrait().resize((86, 86)))
    assert small.verdict == "no_face" and "Move closer" in small.reason


def test_the_most_suspect_face_decides_even_if_it_is_the_smaller(detector):
    found = detector.predict(two_faces())
    assert [face.score >= detector.threshold for face in found.faces] == [False, True]
    assert (found.verdict, found.box) == ("attack", found.faces[1].box) and found.box[0] > 300


def test_a_clip_needs_evidence(detector, tmp_path):
    live, attack = portrait(), recaptured(portrait())
    found = detector.predict(write_clip(tmp_path / "fifth.mp4", [live] * 5 + [attack] * 2 + [live] * 3))
    assert (found.verdict, found.frames_judged, found.frames_seen) == ("attack", 10, 10) and found.box_frame in (5, 6)

    found = detector.predict(write_clip(tmp_path / "glimpse.mp4", [live] + [WALL] * 9))
    assert (found.verdict, found.score, found.frames_judged) == ("no_face", None, 1) and "1 of 10" in found.reason

    whole = write_clip(tmp_path / "whole.avi", [live.rotate(angle % 7) for angle in range(40)]).read_bytes()
    assert detector.predict(whole).verdict == "bonafide"
    found = detector.predict(whole[: len(whole) // 2])
    assert found.verdict == "error" and "cut short" in found.reason


def test_a_bad_file_gives_an_error_line_and_the_rest_go_on(model_path, tmp_path):
    (folder := tmp_path / "in").mkdir()
    portrait().save(folder / "b.jpg")
    WALL.save(folder / "c\x1b.png")
    (folder / "a.png").write_text("broken")
    write_clip(folder / "d.mp4", [portrait(), WALL, portrait()])
    command = "predict", model_path, folder, tmp_path / "gone.mp4", "--frame-scores"
    lines = [
        json.loads(line)
        for line in fas_command(*command, "--json", "--annotate", folder / "marked", status=1).out.splitlines()
    ]
    assert [line["verdict"] for line in lines] == ["error", "bonafide", "no_face", "bonafide", "error"]
    frames = lines[3]["frames"]
    assert frames["1"] is None and lines[3]["score"] == max(frames["0"], frames["2"])
    assert (lines[3]["frames_judged"], lines[3]["frames_seen"]) == (2, 3)
    assert frames[str(lines[3]["box_frame"])] == lines[3]["score"]
    left, _, _, bottom = lines[1]["box"]
    assert Image.open(folder / "marked/b-annotated.png").getpixel((left, bottom)) == (0, 255, 0)
    assert open_media(folder / "marked/d-annotated.mp4").frame_count == 3
    assert "\x1b" not in fas_command(*command, status=1).out


def test_a_camera_gets_verdicts_until_it_ends(recordings, tmp_path, monkeypatch):
    import av

    clip, real_open = write_clip(tmp_path / "feed.mp4", [recaptured(portrait())] * 6), av.open

    def camera(name, format):
        assert (name, av.ContainerFormat(format).is_input) == ("/dev/null", True)
        return real_open(clip)

    monkeypatch.setattr(av, "open", camera)
    lines = fas_command("predict", recordings / "run", "/dev/null").out.splitlines()
    assert {line.split()[0] for line in lines} == {"attack"}


def test_a_stream_is_watched_across_a_dropped_connection(exported, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    live, attack = [portrait()] * 150, [recaptured(portrait())] * 300
    with serving(Mjpeg, (live, "drop"), (attack, "stall")) as address:
        assert "error" in fas_command("predict", exported, address, status=1).out  # not named as a stream
        verdicts = []
        for prediction in fas.load(exported).watch(address, stream=True, frames=3):
            verdicts.append(prediction.verdict)
            if prediction.verdict == "attack":
                break
    assert verdicts[0] == "no_face" and set(verdicts[1:-1]) == {"bonafide"}


def test_threads_can_share_a_detector(detector):
    pictures = [portrait(), WALL, two_faces()] * 3
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(detector.predict, pictures)) == [detector.predict(picture) for picture in pictures]


def test_a_generator_may_reuse_or_close_what_it_gave(detector, recordings):
    paths = [recordings / "raw/live/0.png", recordings / "raw/spoof/0.png"]

    def sources():
        array, image = np.array(portrait()), portrait().copy()
        for path in paths:
            image.paste(Image.open(path))
            array[:] = image
            with path.open("rb") as file:
                yield from (array, image, file)

    assert [each.verdict for each in detector.predict_many(sources())] == ["bonafide"] * 3 + ["attack"] * 3


FORKING = """
import os, signal, sys, fas
detector = fas.load(sys.argv[1])
expected = detector.predict(sys.argv[2])
if child := os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
signal.alarm(60)
print(detector.predict(sys.argv[2]) == expected, "torch" in sys.modules, "fas.training" in sys.modules)
"""


def test_a_forked_worker_answers_and_ends(model_path, recordings, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    said = subprocess.check_output(
        [sys.executable, "-c", FORKING, model_path, recordings / "raw/live/0.png"], text=True
    )
    assert said.split() == ["True", str(model_path.is_dir()), "False"]


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_the_hosts_default_type_changes_nothing(recordings, dtype):
    expected = fas.load(recordings / "run").predict(portrait())
    torch.set_default_dtype(dtype)
    try:
        assert fas.load(recordings / "run").predict(portrait()) == expected
    finally:
        torch.set_default_dtype(torch.float32)


def test_what_is_no_model_is_named(exported, tmp_path):
    (tmp_path / "half.onnx").write_bytes(exported.read_bytes()[:100_000])
    assert "half.onnx is neither a run nor a whole ONNX file" in refused("predict", tmp_path / "half.onnx", "a.png")
    assert "does not exist" in refused("predict", tmp_path / "gone.onnx", "a.png")
    assert "as it was exported" in refused("predict", exported, "a.png", "--precision", "int8")


def test_the_report_is_self_contained_and_shows_faces_only_on_request(trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "<i>run")
    scores = run / "scores-target.csv"
    scores.write_text(scores.read_text().replace(",print,", ",<script>x</script>,"))
    fas_command("report", run)
    page = (run / "report.html").read_text()
    assert "<script" not in page and "<i>" not in page and "&lt;script&gt;x" in page
    assert page.count("src=") == page.count('src="data:image/png') == 8
    assert all(text in page for text in ("t-SNE", "DET", "attention", "histogram bins")) and "single faces" not in page
    fas_command("report", run, "--faces", "--out", tmp_path / "faces.html")
    assert "single faces" in (tmp_path / "faces.html").read_text()
