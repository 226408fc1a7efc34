import http.server
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import safetensors.torch
import timm
import torch

import fas
from fas.backbones.hub import hub_file
from fas.backbones.loading import pin, weights_file
from fas.settings.model import ModelSettings

CLIP = "vit_base_patch16_clip_quickgelu_224.openai"


def save(path, name="test_vit", without=(), **options):
    weights = timm.create_model(name, **options).state_dict()
    safetensors.torch.save_file({key: value for key, value in weights.items() if not key.startswith(without)}, path)
    return path


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"without": "blocks.1.mlp.fc1.weight"}, "it lacks 1 of them, such as blocks.1.mlp.fc1.weight"),
        ({"without": "blocks.1.norm1.bias"}, "it lacks 1 of them"),
        ({"without": ("blocks", "patch", "pos", "cls", "norm")}, "it lacks 78"),
        ({"init_values": 0.1}, "it is another model's, .* such as blocks.0.ls1.gamma"),  # as DINOv2's is
        ({"patch_size": 8}, "its patches are 8 pixels wide, not 16"),
        ({"depth": 7}, "it is another model's"),
        ({"reg_tokens": 4, "no_embed_class": True}, ""),
        ({"mlp_ratio": 2}, ""),
    ],
)
def test_another_models_file_is_refused(tmp_path, options, message):
    file = save(tmp_path / "w.safetensors", **options)
    with pytest.raises(fas.FasError, match=f"w.safetensors does not hold weights for test_vit: {message}"):
        fas.create_model(backbone="test_vit", weights=file)


@pytest.mark.parametrize("content", [b"", b"<html>not found</html>"])
@pytest.mark.parametrize("name", ["w.safetensors", "w.pth", "w.npz"])
def test_a_file_of_something_else_is_refused(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(fas.FasError, match="does not hold weights for test_vit"):
        fas.create_model(backbone="test_vit", weights=tmp_path / name)


@pytest.mark.parametrize(("name", "side"), [("test_vit", 32), ("eva02_tiny_patch14_224", 28)])
def test_its_own_file_loads_at_another_size_and_depth(tmp_path, name, side):
    file = save(tmp_path / "w.safetensors", name, num_classes=5)
    model = fas.create_model(backbone=name, weights=file, image_size=side, depth=1, precision="fp32")
    stored = safetensors.torch.load_file(file)["blocks.0.attn.proj.weight"]
    assert torch.equal(model.encoder.vit.blocks[0].attn.proj.weight, stored)


def test_a_refusing_proxy_is_not_asked_for_cached_weights_and_gives_one_message_for_others(tmp_path):
    asked = []

    class Refusing(http.server.BaseHTTPRequestHandler):
        def do_CONNECT(self):
            asked.append(self.path)
            self.send_error(403)

    repository = tmp_path / "models--timm--test_vit.r160_in1k"
    (snapshot := repository / "snapshots" / ("0" * 40)).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(snapshot.name)
    save(snapshot / "model.safetensors")
    code = """
import fas
fas.create_model(backbone="test_vit")
input("loaded\\n")
try:
    fas.create_model(backbone="test_vit2")
except fas.FasError as error:
    print(error)
"""
    with http.server.HTTPServer(("127.0.0.1", 0), Refusing) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        environment = {
            key: value for key, value in os.environ.items() if not key.lower().endswith(("proxy", "offline"))
        }
        environment |= {
            "HF_HUB_CACHE": str(tmp_path),
            "HF_ENDPOINT": f"https://127.0.0.1:{proxy.server_port}",
            "https_proxy": f"http://127.0.0.1:{proxy.server_port}",
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", code], env=environment, **pipes) as process:
            assert process.stdout.readline() == "loaded\n" and not asked
            message, _ = process.communicate("\n")
        proxy.shutdown()
    assert asked and "could not get the pretrained weights of test_vit2" in message and "--weights FILE" in message


def test_weights_that_are_not_on_the_hub_are_fetched_once(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    config = {"url": (source := tmp_path / "w.pth").as_uri()}
    with pytest.raises(fas.FasError, match="could not get the pretrained weights of it"):
        hub_file("it", config)
    source.write_text("weights")
    cached = hub_file("it", config)
    source.unlink()
    assert hub_file("it", config) == cached and Path(cached).read_text() == "weights"


def test_clips_image_tower_comes_from_the_file_that_s_cptl_reads():
    file = weights_file(ModelSettings(backbone=CLIP))
    assert file == weights_file(ModelSettings(method="s-cptl"))
    model = fas.create_model(backbone=CLIP, depth=1, precision="fp32")
    with safetensors.safe_open(file, "pt") as weights:
        assert torch.equal(model.encoder.vit.patch_embed.proj.weight, weights.get_tensor("visual.conv1.weight"))


@pytest.mark.parametrize(
    ("settings", "crop_size", "expected"),
    [
        ({"backbone": "vit_small_patch14_dinov2"}, 224, 224),
        ({"backbone": "vit_small_patch14_reg4_dinov2.lvd142m"}, 256, 252),
        ({"backbone": "vit_small_patch14_dinov2", "image_size": 518}, 224, 518),
        ({"backbone": "vit_small_patch16_dinov3"}, 224, 224),
        ({"backbone": "vit_base_patch16_384"}, 224, None),
        ({"backbone": "test_vit"}, 224, None),
    ],
)
def test_a_backbone_enlarges_the_crops_only_if_its_name_says_so(settings, crop_size, expected):
    assert pin(ModelSettings(**settings), crop_size).image_size == expected
