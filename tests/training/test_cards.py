"""Which card `auto` takes, and what `doctor` says of the others, on pretended ones."""

import functools
import warnings

import pytest
import torch

from fas.cli.setup import _examine
from fas.errors import FasError
from fas.ops import backends, selfcheck
from fas.runs import processes
from fas.runs.processes import choose_device

V100, T4, L4, H100, FUTURE = (7, 0), (7, 5), (8, 9), (9, 0), (13, 0)
GPU = torch.device("cuda", 0)


@pytest.fixture
def pretend(monkeypatch):
    def pretend(*cards, built_for="sm_75 sm_80 sm_86 sm_90", hip=None):
        def capability(device):
            found = cards[getattr(device, "index", device)]
            if found == V100 and not hip:
                warnings.warn("Found GPU0 which is of compute capability (CC) 7.0.", stacklevel=1)
            return found

        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
        monkeypatch.setattr(torch.cuda, "get_arch_list", built_for.split)
        monkeypatch.setattr(torch.cuda, "get_device_capability", capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "that card")
        monkeypatch.setattr(torch.version, "hip", hip)

    return pretend


@pytest.mark.parametrize(
    ("cards", "built_for", "expected"),
    [
        ([T4], "sm_75 sm_80", "cuda:0"),
        ([L4], "sm_75 sm_86", "cuda:0"),
        ([V100], "sm_75 compute_75", "cpu"),
        ([V100, H100], "sm_75 sm_90a", "cuda:1"),
        ([FUTURE], "sm_90 sm_120 compute_90a compute_120f", "cpu"),
        ([FUTURE], "sm_90 compute_120", "cuda:0"),
    ],
)
def test_auto_takes_the_first_card_that_torch_has_code_for(pretend, cards, built_for, expected):
    pretend(*cards, built_for=built_for)
    assert str(choose_device("auto")) == expected


@pytest.mark.filterwarnings("error")
def test_a_card_without_code_is_explained_once_and_refused_by_name(pretend, monkeypatch):
    said = []
    monkeypatch.setattr(processes, "_warn_once", functools.cache(said.append))
    pretend(V100)
    assert choose_device("auto") == choose_device("auto") == torch.device("cpu")
    assert len(said) == 1 and "has no code for that card (capability 7.0)" in said[0]
    with pytest.raises(FasError, match=r"cuda:0 cannot run: .* has no code"):
        choose_device("cuda")


def test_under_torchrun_a_rank_keeps_to_its_own_card(pretend, monkeypatch):
    pretend(H100, H100, V100)
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert str(choose_device("auto")) == "cuda:1"
    monkeypatch.setenv("LOCAL_RANK", "2")
    with pytest.raises(FasError, match="cuda:2 cannot run"):
        choose_device("auto")


@pytest.mark.parametrize(
    ("card", "hip", "ran", "state", "is_fault"),
    [
        (V100, None, False, "unsupported: torch", False),
        (T4, None, False, "unsupported: it is meant for GPUs of capability 8.0 and up", False),
        ((9, 4), "7.0", False, "unsupported on this ROCm", False),
        ((9, 4), "7.0", True, "WRONG", True),
        (H100, None, False, "FAILS TO RUN", True),
        (H100, None, True, "WRONG", True),
    ],
)
def test_doctor_calls_only_wrong_numbers_wrong(pretend, monkeypatch, card, hip, ran, state, is_fault):
    pretend(card, hip=hip)
    monkeypatch.setattr(backends, "obstacle", lambda *_: None)
    monkeypatch.setattr(backends, "check", lambda *_: selfcheck.Result(1.0, "why", ran))
    found = _examine("triton", GPU)
    assert found[0].startswith(state) and found[1] == is_fault
