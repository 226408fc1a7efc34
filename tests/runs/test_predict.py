import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import fas
from fas.evaluation import read_scores
from fas.media import video
from tests.cli.conftest import recaptured
from tests.support import QUICK, fas_command, portrait, refused, stored, write_clip

WALL = Image.new("RGB", (256, 256), "beige")


@pytest.fixture(scope="module")
def detector(recordings):
    return fas.load(recordings / "run")


def test_raw_frames_and_videos_score_as_in_evaluation(recordings, detector, tmp_path):
    fas_command("evaluate", recordings / "run", recordings / "raw", "--scores", tmp_path / "scores.csv")
    evaluated = read_scores(tmp_path / "scores.csv").at("video")
    predictions = [detector.predict(source) for source in evaluated.column("source")]
    assert [p.score for p in predictions] == pytest.approx(evaluated.values, abs=1e-6)
    assert [p.verdict for p in predictions] == ["bonafide"] * 5 + ["attack"] * 5


def test_one_picture_scores_alike_in_every_form(detector, tmp_path):
    pixels, exif = np.asarray(portrait()), Image.Exif()
    exif[0x0112] = 6
    portrait().rotate(90).convert("RGBA").save(tmp_path / "a.png", exif=exif)
    forms = [tmp_path / "a.png", str(tmp_path / "a.png"), Image.open(tmp_path / "a.png"), portrait(), pixels]
    expected = detector.predict(pixels[..., ::-1], bgr=True)
    assert expected.verdict == "bonafide" and all(detector.predict(form) == expected for form in forms)
    with pytest.raises(fas.FasError, match="must be uint8"):
        detector.predict(pixels / 255)


def test_no_face_gives_no_verdict(detector, tmp_path):
    for source in (WALL, write_clip(tmp_path / "wall.mp4", [WALL] * 2)):
        found = detector.predict(source)
        assert (found.verdict, found.score, found.box) == ("no_face", None, None)


def test_the_most_suspect_face_decides_even_if_it_is_the_smaller(detector):
    frame = Image.new("RGB", (512, 256), "grey")
    frame.paste(portrait())
    frame.paste(recaptured(portrait()).resize((160, 160)), (300, 40))
    found = detector.predict(frame)
    assert [face.score >= detector.threshold for face in found.faces] == [False, True]
    assert (found.verdict, found.box) == ("attack", found.faces[1].box) and found.box[0] > 300


def test_a_bad_file_gives_an_error_line_and_the_rest_go_on(recordings, tmp_path):
    (folder := tmp_path / "in").mkdir()
    portrait().save(folder / "b.jpg")
    WALL.save(folder / "c\x1b.png")
    (folder / "a.png").write_text("broken")
    write_clip(folder / "d.mp4", [portrait(), WALL, portrait()])
    command = "predict", recordings / "run", folder, tmp_path / "gone.mp4", "--frame-scores"
    lines = [
        json.loads(line)
        for line in fas_command(*command, "--json", "--annotate", folder / "marked", status=1).out.splitlines()
    ]
    assert [line["verdict"] for line in lines] == ["error", "bonafide", "no_face", "bonafide", "error"]
    assert lines[3]["frames"]["1"] is None and lines[3]["score"] == pytest.approx(
        (lines[3]["frames"]["0"] + lines[3]["frames"]["2"]) / 2
    )
    left, _, _, bottom = lines[1]["box"]
    assert Image.open(folder / "marked/b-annotated.png").getpixel((left, bottom)) == (0, 255, 0)
    assert len(list(video.all_frames(str(folder / "marked/d-annotated.mp4")))) == 3
    assert "\x1b" not in fas_command(*command, status=1).out


def test_a_camera_gets_verdicts_until_it_ends(recordings, tmp_path, monkeypatch):
    import av

    clip, real_open = write_clip(tmp_path / "feed.mp4", [portrait(), WALL, recaptured(portrait())]), av.open

    def camera(name, format):
        assert (name, av.ContainerFormat(format).is_input) == ("/dev/null", True)
        return real_open(clip)

    monkeypatch.setattr(av, "open", camera)
    lines = fas_command("predict", recordings / "run", "/dev/null").out.splitlines()
    assert re.fullmatch("bonafide( no_face)?( attack)?", " ".join(line.split()[0] for line in lines))


STANDALONE = """
import json, sys, numpy, onnxruntime, PIL.Image
session = onnxruntime.InferenceSession(sys.argv[1])
crop = numpy.asarray(PIL.Image.open(sys.argv[2]), numpy.float32).transpose(2, 0, 1) / 255
scores = session.run(["score"], {"images": numpy.stack([crop, 1 - crop, crop, crop, crop])})[0]
imported = "fas" in sys.modules or "torch" in sys.modules
print(json.dumps([scores.tolist(), session.get_modelmeta().custom_metadata_map, imported]))
"""


@pytest.mark.parametrize("method", [[], ["--method", "s-cptl", "--prompts.depth", 2]])
def test_an_exported_model_runs_on_its_own(crops, tmp_path, method):
    import onnx

    run, file, picture = tmp_path / "run", tmp_path / "model.onnx", next(crops.parent.glob("crops/*/*.png"))
    fas_command("train", crops, "--out", run, *QUICK, *method, "--steps", 5)
    fas_command("export", run, file)
    assert {node.domain for node in onnx.load(file).graph.node} == {""}
    assert fas.__path__[0].encode() not in file.read_bytes()
    scores, metadata, imported = json.loads(subprocess.check_output([sys.executable, "-c", STANDALONE, file, picture]))
    expected = fas.load(run, precision="fp32").predict(picture).score
    assert [scores[0], scores[4]] == pytest.approx([expected] * 2, abs=1e-4) and not imported
    assert float(metadata["threshold"]) == stored(run)[1]["threshold"]
    assert json.loads(metadata["crop"])["size"] == 32 and "RGB" in metadata["input"]


def test_a_failed_export_writes_nothing(trained, tmp_path, monkeypatch):
    import onnxruntime

    run = onnxruntime.InferenceSession.run
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", lambda *arguments: [run(*arguments)[0] + 0.01])
    assert "nothing was written" in refused("export", trained, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
    assert "is an input" in refused("export", trained, trained / "model.safetensors")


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
