"""Methods from outside the package."""

import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pytest

import fas
from fas.methods import SAdapterModel
from fas.settings import methods
from fas.settings.model import ModelSettings
from tests.support import TINY


class Mine(SAdapterModel):
    default_backbone = "test_vit"

    @dataclass(frozen=True)
    class Options:
        weight: float = 1.0
        count: int = 2
        on: bool = False
        name: str = "a"
        mode: Literal["1", "2"] = "1"


@pytest.fixture(autouse=True)
def empty_table(monkeypatch):
    monkeypatch.setattr(methods, "registered", {})


def test_options_are_typed_and_stored_with_their_defaults():
    fas.register_method("mine", Mine)
    typed = {"count": "3", "on": "True", "name": "007", "mode": "2"}
    model = fas.create_model("mine", pretrained=False, depth=1, options=typed)
    assert model.options == Mine.Options(1.0, 3, True, "007", "2")
    assert model.settings.options == {"weight": 1.0, "count": 3, "on": True, "name": "007", "mode": "2"}
    assert model.settings.backbone.startswith("test_vit.")


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("mine", {"wieght": 1}, "Did you mean 'options.weight'"),
        ("mine", {"count": "many"}, "options.count must be of type int"),
        ("s-adapter", {"weight": 1}, "takes no options"),
        ("mien", {}, "unknown method 'mien'. Did you mean 'mine'"),
        ("this:s", {}, "unknown method 'this:s'"),
    ],
)
def test_a_wrong_method_or_option_is_named_and_nothing_is_imported(method, options, message):
    fas.register_method("mine", Mine)
    with pytest.raises(fas.FasError, match=message):
        ModelSettings(method=method, options=options)
    assert "this" not in sys.modules


@pytest.mark.parametrize(("name", "cls", "message"), [("s-cptl", Mine, "built in"), ("mine", dict, "subclass of")])
def test_a_wrong_registration_is_refused(name, cls, message):
    with pytest.raises(fas.FasError, match=message):
        fas.register_method(name, cls)


def test_an_installed_package_adds_a_method(tmp_path, monkeypatch):
    (tmp_path / "their_method.py").write_text("import fas.methods\nclass Theirs(fas.methods.SAdapterModel): pass\n")
    about = tmp_path / "theirs-1.dist-info"
    about.mkdir()
    (about / "METADATA").write_text("Name: theirs\nVersion: 1\n")
    (about / "entry_points.txt").write_text("[fas.methods]\ntheirs = their_method:Theirs\nbroken = nowhere:Model\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert type(fas.create_model("theirs", **TINY)).__name__ == "Theirs"
    with pytest.raises(fas.FasError, match="'broken' is installed as nowhere:Model"):
        fas.create_model("broken")


def test_the_page_on_extending(crops, tmp_path, monkeypatch):
    method, experiment = re.findall(
        r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/extending.md").read_text(), re.DOTALL
    )[:2]
    assert len(method.splitlines()) < 50
    monkeypatch.chdir(tmp_path)
    small = {**TINY, "steps": 2, "batch_size": 8, "device": "cpu"}
    protocol = fas.protocol
    monkeypatch.setattr(fas, "protocol", lambda name, _, **given: protocol(name, crops, **given | small), raising=False)
    exec(method + experiment, {"__name__": __name__})

    run = next(Path("gated").glob("**/model.safetensors")).parent
    assert '"separation"' in (run / "log.jsonl").read_text()
    gates = [value for name, value in fas.load(run).model.trainable().items() if name.endswith("gate")]
    assert len(gates) == 4 and all(gate.any() for gate in gates)
    assert list(Path("baseline").glob("**/model.safetensors"))
    methods.registered.clear()
    with pytest.raises(fas.FasError, match="unknown method 'gated'"):
        fas.load(run)
