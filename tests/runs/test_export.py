import contextlib
import dataclasses
import io
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

import fas
from fas.faces.graph import FLOAT, Port, build, nodes_behind, op, placeholder
from fas.faces.runtime import Session
from fas.runs import tracing
from fas.runs.checkpoint import Checkpoint
from fas.runs.halving import halved
from fas.runs.pipeline import REASONS
from fas.runs.quantising import quantised
from fas.settings.crop import DecisionSettings
from tests.runs.conftest import WALL, recaptured, two_faces
from tests.support import FORMAT_1, QUICK, TINY, awaken, fas_command, portrait, refused, stored

VERDICTS = {0: "bonafide", 1: "attack", -1: "no_face"}


def pictures():
    """Every outcome, with faceless frames after others, since a runtime may keep what an earlier call left."""
    close, cramped = portrait().crop((45, 35, 205, 195)), portrait().crop((72, 60, 178, 176))
    return [WALL, portrait(), WALL, two_faces(), portrait().resize((86, 86)), recaptured(portrait()), close, cramped]


def variant(run, folder, crop=None, **settings):
    """The run's weights under other settings."""
    checkpoint = Checkpoint.read(run)
    settings = dataclasses.replace(checkpoint.settings, **settings)
    crop = dataclasses.replace(checkpoint.crop, **(crop or {}))
    dataclasses.replace(checkpoint, settings=settings, crop=crop).write(folder / "model.safetensors")
    return folder


def in_onnxruntime(file):
    session = Session(file)
    names = [output.name for output in session.get_outputs()]
    return lambda pixels: dict(zip(names, session.run(None, {"image": pixels}), strict=True))


def in_openvino(file):
    import openvino

    return openvino.Core().compile_model(file, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})


@pytest.mark.parametrize(
    ("crop", "settings"),
    [
        ({}, {"decision": DecisionSettings(close_up=1.6, close_up_penalty=50, least_room=1.1)}),
        ({}, {"view": "context", "decision": DecisionSettings(faces="largest")}),
        ({"detector": "mtcnn", "context": 0.0, "margin": 0.1}, {}),
    ],
    ids=["close-ups", "context", "format-1"],
)
def test_the_file_alone_judges_as_the_run_does(recordings, tmp_path, monkeypatch, crop, settings):
    monkeypatch.setenv("CI", "true")  # turns OpenVINO's telemetry off
    run = variant(recordings / "run", tmp_path, crop, **settings)
    file = fas.export(run, tmp_path / "model.onnx").path
    detector = fas.load(run, precision="fp32")
    expected = [detector.predict(picture) for picture in pictures()]
    if detector.rules.close_up:
        assert [(each.verdict, each.reason) for each in expected[-2:]] == [
            ("attack", REASONS[3]),
            ("no_face", REASONS[3]),
        ]
    for judge in (in_onnxruntime(file), in_openvino(file)):
        for picture, wanted in zip(pictures(), expected, strict=True):
            found = judge(np.array(picture))
            assert VERDICTS[int(found["verdict"])] == wanted.verdict
            assert REASONS[int(found["reason"])] == (wanted.reason or "")
            assert tuple(found["box"]) == (wanted.box or (0, 0, 0, 0))
            assert found["score"] == pytest.approx(1 if wanted.score is None else wanted.score, abs=1e-3)
            judged = found["face_verdicts"] >= 0
            assert found["face_boxes"][judged].tolist() == [list(face.box) for face in wanted.faces]
            assert found["face_scores"][judged] == pytest.approx([face.score for face in wanted.faces], abs=1e-3)


def test_the_file_is_standard_and_names_no_folder(exported):
    onnx.checker.check_model(exported)
    assert [entry.domain for entry in onnx.load(exported).opset_import] == [""]
    assert fas.__path__[0].encode() not in exported.read_bytes()


def test_a_large_photograph_is_judged_alike(recordings, exported):
    portrait().resize((3000, 3000)).save(file := io.BytesIO(), "JPEG")
    ours, theirs = (fas.load(each).predict(file.getvalue()) for each in (recordings / "run", exported))
    assert ours == dataclasses.replace(theirs, score=ours.score, faces=ours.faces) and ours.box[2] > 1800
    assert ours.score == pytest.approx(theirs.score, abs=1e-3)


def test_a_face_that_is_too_small_only_at_a_reduced_scale_is_judged(recordings, tmp_path):
    photograph = Image.new("RGB", (1440, 1440), "grey")
    photograph.paste(portrait().resize((180, 180)), (600, 600))
    photograph.save(tmp_path / "far.jpg")
    run = variant(recordings / "run", tmp_path, {"min_face": 0.03})
    for each in (run, fas.export(run, tmp_path / "model.onnx")):
        left, _, right, _ = fas.load(each).predict(tmp_path / "far.jpg").box
        assert 40 <= right - left < 80


def test_one_photo_is_judged_alike_with_no_heavy_import(recordings, exported):
    photo = recordings / "raw/live/0.png"
    code = "import sys, fas.cli; fas.cli.main(sys.argv[1:]); assert not {'torch', 'onnx', 'av'} & set(sys.modules)"
    said = json.loads(subprocess.check_output([sys.executable, "-c", code, "predict", exported, photo, "--json"]))
    expected = fas.load(exported).predict(photo)
    assert (said["score"], tuple(said["box"])) == (pytest.approx(expected.score, abs=1e-5), expected.box)


@pytest.mark.parametrize("method", ["s-adapter", "s-cptl"])
def test_a_format_1_run_exports_in_both_forms(tmp_path, method):
    run, picture = FORMAT_1 / method, next(FORMAT_1.glob("data/crops/*/*.png"))
    expected = fas.load(run, precision="fp32").predict(picture).score
    whole = fas.load(fas.export(run, tmp_path / "whole.onnx"))
    assert whole.predict(picture).score == pytest.approx(expected, abs=1e-4)

    fas_command("export", run, tmp_path / "crops.onnx", "--crops-only")
    session = Session(tmp_path / "crops.onnx")
    crop = np.asarray(Image.open(picture), np.float32).transpose(2, 0, 1) / 255
    (scores,) = session.run(["score"], {"images": np.stack([crop, 1 - crop, crop, crop, crop])})
    assert [scores[0], scores[4]] == pytest.approx([expected] * 2, abs=1e-4) and scores[1] != scores[0]
    metadata = session.get_modelmeta().custom_metadata_map
    assert float(metadata["threshold"]) == stored(run)[1]["threshold"]
    assert json.loads(metadata["crop"])["size"] == 32 and "RGB" in metadata["input"]
    assert "for crops alone" in refused("predict", tmp_path / "crops.onnx", picture)


def test_code_for_tight_crops_fails_on_a_file_that_wants_something_else(recordings, exported, tmp_path):
    run = variant(recordings / "run", tmp_path, view="context")
    for file in (exported, fas.export(run, tmp_path / "crops.onnx", crops_only=True).path):
        with pytest.raises(ValueError, match="missing"):
            Session(file).run(["score"], {"images": np.zeros((1, 3, 32, 32), np.float32)})


def as_graph(module, example, rewrite=lambda result, argument: result):
    """The graph's answer for the example, and its size."""
    argument = placeholder()
    result = rewrite(tracing.traced(module, torch.zeros_like(example), argument), argument)
    content = build([Port("x", argument, FLOAT, example.shape)], [Port("y", result, FLOAT, ["a", "b"])])
    session = Session(content.SerializeToString())
    return session.run(None, {"x": example.numpy()})[0], content.ByteSize()


@pytest.mark.parametrize(
    "settings",
    [
        {"adapter": {"bins": 3, "placement": "concat"}},
        {"method": "combined", "prompts": {"depth": 2}},
        {"method": "s-cptl", "prompts": {"variant": "cocoop"}},
    ],
)
def test_the_built_in_methods_need_no_other_exporter(monkeypatch, settings):
    monkeypatch.delattr(tracing, "_exported_by_torch")
    model = awaken(fas.create_model(**TINY, **settings, kernels="reference", precision="fp32")).eval()
    images = torch.rand(1, 3, 32, 32)
    np.testing.assert_allclose(as_graph(model, images)[0], model(images).detach(), atol=1e-3)


def test_a_model_with_other_operators_goes_through_torchs_exporter():
    module, x = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Softplus()).eval(), torch.randn(1, 4)
    np.testing.assert_allclose(as_graph(module, x)[0], module(x).detach(), atol=1e-5)


def test_int8_is_a_quarter_of_the_size_and_bears_an_outlying_channel():
    module, x = torch.nn.Linear(512, 512), torch.randn(20, 512)
    x[:, 7] = 100
    module.weight.data[:, 7] = 0
    (exact, size), (rounded, small_size) = as_graph(module, x), as_graph(module, x, quantised)
    assert small_size < 0.28 * size
    assert np.linalg.norm(rounded - exact) < 0.08 * np.linalg.norm(exact)  # 0.2 without the rotation


def test_int8_sums_fit_the_16_bits_of_processors_without_vnni():
    argument = placeholder()
    matrix = np.random.default_rng(0).normal(size=(256, 256)).astype(np.float32)
    nodes = nodes_behind([quantised(op.MatMul(argument, matrix), argument)])
    (weights,) = (node.inputs[1].node.constant.astype(int) for node in nodes if node.operator == "MatMulInteger")
    assert 30_000 < 255 * np.abs(weights[::2] + weights[1::2]).max() < 2**15


def test_weights_are_stored_in_16_bits_only_if_none_changes():
    module, x = torch.nn.Linear(256, 256).half().float(), torch.randn(3, 256)
    (exact, size), (found, small_size) = as_graph(module, x), as_graph(module, x, halved)
    assert small_size < 0.51 * size and np.array_equal(found, exact)
    for misfit in (1 + 2**-12, 1e6):
        module.weight.data[5, 5] = misfit
        assert as_graph(module, x, halved)[1] == size


def test_adapters_that_add_nothing_are_left_out():
    model = fas.create_model(**TINY, kernels="reference", precision="fp32").eval()
    torch.nn.init.normal_(model.head.weight)
    images = torch.rand(1, 3, 32, 32)
    for is_tuned in (False, True):
        model.encoder.vit.blocks[0].adapter_mlp.up.weight.data[0, 0] = is_tuned
        nodes = nodes_behind([tracing.traced(model, images, placeholder())])
        assert sum(node.operator == "Conv" for node in nodes) == 1 + is_tuned  # the first embeds the patches
        np.testing.assert_allclose(as_graph(model, images)[0], model(images).detach(), atol=1e-4)


def test_an_int8_file_gives_the_runs_verdicts(recordings, exported, tmp_path):
    fas_command("export", recordings / "run", tmp_path / "small.onnx", "--precision", "int8")
    found, expected = (fas.load(file).predict_many(pictures()[:6]) for file in (tmp_path / "small.onnx", exported))
    assert [each.verdict for each in found] == [each.verdict for each in expected]
    assert (tmp_path / "small.onnx").stat().st_size < exported.stat().st_size


def test_a_failed_export_writes_nothing(trained, tmp_path, monkeypatch):
    from fas.runs.file_scorer import FileScorer

    monkeypatch.setattr(FileScorer, "margins", lambda _, faces: [face.material + 0.01 for face in faces])
    assert "nothing was written" in refused("export", trained, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
    assert "is an input" in refused("export", trained, trained / "model.safetensors")


def test_an_export_can_be_repeated_and_replaces_nothing_else(trained, tmp_path):
    first = fas.export(trained, tmp_path / "model.onnx").path.read_bytes()
    assert fas.export(trained, tmp_path / "model.onnx").path.read_bytes() == first
    (tmp_path / "mine.onnx").write_text("mine")
    assert "no record of writing it" in refused("export", trained, tmp_path / "mine.onnx")


def test_the_manuals_code_runs(recordings, exported, tmp_path):
    """The last block must need nothing but onnxruntime, NumPy and Pillow."""
    manual = (Path(__file__).parents[2] / "docs/deployment.md").read_text()
    *with_fas, alone = [
        block for block in re.findall(r"```python\n(.*?)```", manual, re.DOTALL) if "watch" not in block
    ]
    shutil.copy(exported, tmp_path / "model.onnx")
    shutil.copytree(recordings / "run", tmp_path / "run")
    shutil.copytree(recordings / "raw/spoof", tmp_path / "uploads")
    portrait().save(tmp_path / "visitor.jpg")
    with contextlib.chdir(tmp_path), contextlib.redirect_stdout(io.StringIO()) as out:
        exec("\n".join(with_fas), {})
    assert out.getvalue().startswith("bonafide") and out.getvalue().count("attack") == 5
    without = "import sys; sys.modules.update(fas=None, torch=None, onnx=None)\n"
    assert subprocess.check_output([sys.executable, "-c", without + alone], cwd=tmp_path).startswith(b"bonafide")


def test_a_packed_run_needs_nothing_outside_its_folder(crops, tmp_path):
    import safetensors.torch
    import timm

    backbone = tmp_path / "backbone.safetensors"
    safetensors.torch.save_file(timm.create_model("test_vit").state_dict(), backbone)
    flags = [flag for flag in QUICK if flag != "--no-pretrained"]
    fas_command("train", crops, "--out", tmp_path / "run", *flags, "--weights", backbone, "--steps", 2)
    expected = fas.load(tmp_path / "run").predict(portrait())
    for _ in range(2):
        fas_command("export", tmp_path / "run", tmp_path / "packed", "--pack")
    backbone.unlink()
    assert fas.load((tmp_path / "packed").rename(tmp_path / "moved")).predict(portrait()) == expected
