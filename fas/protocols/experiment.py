"""Runs a protocol's folds and seeds, each as an ordinary resumable run."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from fas.data.dataset import Dataset
from fas.data.samples import by_class
from fas.errors import FasError
from fas.evaluation.metrics import measure
from fas.files import locked, read_text, write_file
from fas.progress import log
from fas.protocols.folds import PROTOCOLS, Fold, make_folds
from fas.protocols.published import PUBLISHED
from fas.protocols.results import Figures, FoldResult, Results
from fas.runs.checkpoint import read_log
from fas.runs.processes import choose_device, joining_team
from fas.settings.fields import differences
from fas.settings.model import ModelSettings
from fas.settings.source import Level
from fas.settings.training import TrainSettings
from fas.training.loop import train
from fas.training.record import recipe, require_same
from fas.training.task import Task


def run_protocol(
    name: str, data: Dataset, settings: TrainSettings, out: Path, seeds: int = 1, extra: Sequence[str] = ()
) -> Results | None:
    """Writes results.md, results.tex and results.csv. Under torchrun, only the first process gets results."""
    if settings.target is not None or seeds < 1:
        raise FasError("a protocol chooses its own targets, and needs at least one seed")
    folds, level = make_folds(name, data, extra), PROTOCOLS[name].level
    second_version = any(fold.target.samples[0].domain == "siw-mv2" for fold in folds)  # not the paper's population
    title = "+".join(["siw-mv2" if name == "siw-m" and second_version else name, *extra])
    with joining_team(choose_device(settings.device)) as team, ExitStack() as stack:
        if team.leads:
            stack.enter_context(locked(out))
            _claim(out, {"protocol": title, **recipe(settings)})
        found = []
        for fold in folds:
            runs = []
            for seed in range(settings.seed, settings.seed + seeds):
                log.info(f"{title}: fold {fold.name}, seed {seed}")
                folder = out / _folder_name(fold.name) / f"seed-{seed}"
                runs.append(_run(fold, dataclasses.replace(settings, seed=seed), folder, level, name == "siw-m"))
            found.append(FoldResult(fold.name, _tested(fold.target, level), fold.fingerprint(), runs))
        if not team.leads:
            return None
        results = Results(title, _describe(settings), level, found, *PUBLISHED.get((settings.method, title), ("", {})))
        results.write(out)
        return results


def _claim(out: Path, identity: dict[str, Any]) -> None:
    """Another experiment's folds may have other names, but its tables would have the same."""
    if (path := out / "protocol.json").exists():
        require_same(out, json.loads(read_text(path)), identity)
    elif tables := sorted(out.glob("results.*")):
        raise FasError(f"{tables[0]} was not written by this experiment. Choose another --out")
    write_file(path, json.dumps(identity, indent=2))


def _tested(target: Dataset, level: Level) -> str:
    scored, faceless = target.samples, target.faceless
    if level == "video":
        videos = {sample.recording: sample for sample in scored}
        scored, faceless = (
            [*videos.values()],
            [*{s.recording: s for s in faceless if s.recording not in videos}.values()],
        )
    return by_class(scored) + (f"; no face in {by_class(faceless)}" if faceless else "")


def _folder_name(name: str) -> str:
    safe = re.sub(r"[^\w-]", "_", name)[:80]
    return safe if safe == name else f"{safe}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"


def _run(fold: Fold, settings: TrainSettings, folder: Path, level: Level, at_one_half: bool) -> Figures:
    checkpoint, scores = train(settings, Task(fold.source, fold.target, fold.shots, watch=level), folder)
    assert scores is not None
    ours = measure(scores.at(level), checkpoint.threshold)
    watched = [
        (line["target_eer"], -line["target_auc"]) for line in read_log(folder) if line.get("target_eer") is not None
    ]
    eer, auc = min([*watched, (ours.eer, -ours.auc)]) if ours.eer is not None and ours.auc is not None else (None, None)
    figures = {"Deployable HTER": ours.hter, "Deployable ACER": ours.acer}
    if at_one_half:
        figures["Deployable ACER at 0.5"] = measure(scores.at(level), 0.5).acer
    figures |= {"Deployable EER": ours.eer, "Deployable AUC": ours.auc}
    return figures | {"As in the literature: EER": eer, "As in the literature: AUC": None if auc is None else -auc}


def _describe(settings: TrainSettings) -> str:
    """The method, with whatever makes it an ablation."""
    default = dataclasses.asdict(ModelSettings(method=settings.method))
    own = {name: value for name, value in dataclasses.asdict(settings).items() if name in default}
    changed = differences(own | {"seed": 0, "weights": None, "backbone": None}, default)
    return "; ".join([f"{settings.method} on {settings.backbone_name}", f"{settings.steps} steps", *changed])
