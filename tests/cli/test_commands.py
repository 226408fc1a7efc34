import functools
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fas
from fas.cli import COMMANDS
from tests.support import QUICK, TINY, TINY_FLAGS, fas_command, portrait, recaptured, refused, write_clip

ROOT = Path(__file__).parents[2]


def test_help_loads_nothing_heavy():
    code = f"""
import contextlib, sys, fas.cli
for name in {["--help", *COMMANDS]}:
    with contextlib.suppress(SystemExit):
        fas.cli.main([name, "--help"])
sys.exit(" ".join({{"torch", "numpy", "PIL", "av"}} & set(sys.modules)) or 0)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).count("usage: fas") == len(COMMANDS) + 1


def test_a_typo_gets_the_nearest_name(crops, tmp_path):
    assert "Did you mean 'train'" in refused("trian")
    assert "--batch-size" in fas_command("train", crops, "--out", tmp_path, "--batchsize", 8, status=2).err
    (tmp_path / "c.yaml").write_text("adapter: {thetta: 1}")
    assert "c.yaml: unknown setting 'adapter.thetta'. Did you mean 'adapter.theta'" in refused(
        "train", crops, "--out", tmp_path, "--config", tmp_path / "c.yaml"
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--steps", 0], "steps must be between"),
        (["--target", "d"], "There are: a, b, c"),
        (["--device", "gpu"], "--device must be"),
        (["--device", "cuda:99"], "not available"),
        (["--kernels", "cuda"], "kernels='cuda' cannot run"),
        (["--precision", "int8", "--kernels", "reference"], "int8"),
        (["--image-size", 40], "multiple of"),
        (["--config", "missing.yaml"], "cannot read missing.yaml"),
    ],
)
def test_a_mistake_is_named_and_starts_no_run(crops, tmp_path, options, message):
    assert message in refused("train", crops, "--out", tmp_path, *QUICK, *options)
    assert not list(tmp_path.glob("[!.]*"))


def test_scores_go_from_evaluate_to_metrics_unchanged(trained, crops, tmp_path):
    """By frame, since a run's videos follow its own rule, and `fas metrics` takes the mean."""
    by_frame = "--level", "frame", "--json"
    evaluated = fas_command("evaluate", trained, crops, "--scores", tmp_path / "s.csv", *by_frame)
    assert "was trained on 48 of these frames (90 in all)" in evaluated.err
    assert {"auc", "eer", "hter", "apcer", "bpcer", "acer", "threshold"} <= set(evaluated.json)
    threshold = repr(evaluated.json["threshold"])
    assert fas_command("metrics", tmp_path / "s.csv", "--threshold", threshold, *by_frame).json == evaluated.json
    assert "is an input" in refused("evaluate", trained, crops, "--scores", crops)


def test_doctor():
    assert re.search(r"cpp +cpu +agrees with the reference", fas_command("doctor").out)


def test_demo(tmp_path):
    said = fas_command("demo", "--out", tmp_path).out
    assert "simulated" in said and "protects nothing" in said and "8 bona fide and 8 attack videos" in said
    assert re.search(r"HTER +0\.00%", said)
    assert "protects nothing" in (tmp_path / "report.html").read_text()


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def test_the_guides_commands_and_code_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folders = {"recordings/door": 3, "recordings/desk": 2, "new-camera": 1, "calibration": 2}
    for place, (folder, count) in enumerate(folders.items()):
        for name, image in (("bonafide", portrait()), ("attack/print", recaptured(portrait()))):
            for i in range(count):
                view = image.rotate(4 * i, translate=(12 * place - 18, 6 * i))
                write_clip(tmp_path / f"{folder}/{name}/{i}.mp4", [view.resize((192, 192))])
    portrait().save("visitor.jpg")
    commands = [
        shlex.split(line)
        for block in blocks("guide.md", "sh")
        for line in block.splitlines()
        if line.startswith("fas ")
    ]
    smaller = {"train": TINY_FLAGS}
    for _, name, *arguments in commands:
        fas_command(name, *arguments, *smaller.get(name, []))
    assert {command[1] for command in commands} >= {"prepare", "train", "adapt", "calibrate", "predict", "export"}
    names = {}
    monkeypatch.setattr(fas, "train", functools.partial(fas.train, **TINY))
    for block in blocks("guide.md", "python"):
        exec(block, names)
    assert names["exported"].score == pytest.approx(names["result"].score, abs=0.02)


def test_the_library_guides_code_runs():
    names = {}
    for block in blocks("library.md", "python"):
        exec(block, names)
    assert names["model"].head.weight.grad.any()


@pytest.mark.long
@pytest.mark.parametrize("how", ["wheel without nvcc", "git"])
def test_an_installed_copy_runs_from_another_folder(tmp_path, how):
    """The dependencies come from this environment; the package is built in isolation, from the last commit."""
    pip, target = [sys.executable, "-m", "pip", "--quiet"], tmp_path / "site"
    source, environment = f"git+file://{ROOT}", dict(os.environ)
    if how != "git":
        path = os.pathsep.join(p for p in os.get_exec_path() if not shutil.which("nvcc", path=p))
        subprocess.run(
            [*pip, "wheel", "--no-deps", "-w", tmp_path, source],
            check=True,
            env=environment | {"PATH": path, "CUDA_HOME": str(tmp_path)},
        )
        (source,) = tmp_path.glob("*.whl")
    subprocess.run([*pip, "install", "--no-deps", "--target", target, source], check=True)
    code = "import sys, fas.cli, fas._cpu, fas.triton_kernels.style as s; print(fas._cpu.__file__, s.__file__)"
    code += "; sys.exit(fas.cli.main(['demo', '--steps', '2']))"
    result = subprocess.run(
        [sys.executable, "-c", code],
        cwd=tmp_path,
        env=environment | {"PYTHONPATH": str(target)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0 and "cpp kernels" in result.stderr and result.stdout.count(str(target)) == 2, (
        result.stderr
    )
    assert bool(list(target.glob("fas/_cuda*"))) == (how == "git" and bool(shutil.which("nvcc")))


def test_a_command_that_imports_torch_ends_without_a_report_of_leaks():
    ended = subprocess.run([sys.executable, "-m", "fas", "doctor"], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (0, "")
