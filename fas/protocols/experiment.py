"""`fas.protocol`: runs a protocol's folds and seeds, each as an ordinary resumable run."""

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
from fas.errors import FasError, require_choice
from fas.evaluation import measure
from fas.files import adopt, locked, read_text, require_replaceable, write_file
from fas.progress import log
from fas.protocols.folds import PROTOCOLS, Fold, make_folds
from fas.protocols.published import PUBLISHED
from fas.protocols.results import Figures, FoldResult, Results
from fas.runs.processes import choose_device, joining_ranks
from fas.runs.run import Run
from fas.settings.fields import differences
from fas.settings.recipes import resolve
from fas.settings.source import Level
from fas.settings.training import RESUMABLE, TrainSettings
from fas.training import loop
from fas.training.api import Data, Place, Request
from fas.training.record import fixed_settings, identity_from_format_1, require_same
from fas.training.task import Task

IDENTITY = "protocol.json"
TABLES = ("results.md", "results.tex", "results.csv")
AS_PUBLISHED = {"recipe": "paper", "decision": {"clip": "mean"}}


def protocol(
    name: str,
    data: Data,
    out: Place,
    *,
    seeds: int = 1,
    extra: Sequence[str] = (),
    config: Place | None = None,
    **settings: Any,
) -> Results:
    """Trains and tests each fold and seed, and writes results.md, results.tex and results.csv. It resumes.

    Args:
        extra: domains to add to every fold's source.
        settings: as for `fas.train`. The papers' protocols take the paper recipe unless another is named.
    """
    require_choice("protocol", name, PROTOCOLS)
    folder = Path(out)
    extra = [extra] if isinstance(extra, str) else extra
    request = Request.of(settings, config)
    earlier = _earlier_identity(folder)
    chosen = request.settings(earlier, AS_PUBLISHED if PROTOCOLS[name].published else None)
    if chosen.target is not None or seeds < 1:
        raise FasError("a protocol chooses its own targets, and needs at least one seed")
    dataset = request.open(data, chosen, earlier)
    if earlier and "crop" not in earlier:  # format 1, which knew no groups of like frames
        dataset = dataset.ungrouped()
    folds = make_folds(name, dataset, extra)
    level = PROTOCOLS[name].level
    title = "+".join([_exact_name(name, folds), *extra])

    with joining_ranks(choose_device(chosen.device)) as ranks, ExitStack() as stack:
        if ranks.is_first:
            stack.enter_context(locked(folder))
            _claim(folder, {"protocol": title, **fixed_settings(chosen), "crop": dataclasses.asdict(dataset.crop)})
        found, steps = [], set()
        for fold in folds:
            figures = []
            for seed in range(chosen.seed, chosen.seed + seeds):
                log.info(f"{title}: fold {fold.name}, seed {seed}")
                run = loop.train(
                    dataclasses.replace(chosen, seed=seed),
                    Task(fold.source, fold.target, fold.shots, watch=level),
                    folder / _folder_name(fold.name) / f"seed-{seed}",
                    request.functions,
                )
                figures.append(_figures(run, level, at_one_half=name == "siw-m"))
                steps.add(run.checkpoint.settings.steps or 0)
            found.append(FoldResult(fold.name, _tested(fold.target, level), fold.fingerprint(), figures))
        paper, published = PUBLISHED.get((chosen.method, title), ("", {}))
        results = Results(title, _describe(chosen, steps), level, found, paper, published)
        if ranks.is_first:
            results.write(folder)
    return results


def _exact_name(name: str, folds: list[Fold]) -> str:
    """SiW-M's second version is not the paper's population."""
    second_version = name == "siw-m" and folds[0].target.samples[0].domain == "siw-mv2"
    return "siw-mv2" if second_version else name


def _earlier_identity(folder: Path) -> dict[str, Any] | None:
    if not (folder / IDENTITY).exists():
        return None
    try:
        identity = json.loads(read_text(folder / IDENTITY))
    except json.JSONDecodeError:
        identity = None
    if not isinstance(identity, dict) or not {"protocol", "method", "adapter"} <= set(identity):
        raise FasError(f"{folder / IDENTITY} was not written by fas. Choose another --out")
    return identity if "recipe" in identity else identity_from_format_1(identity)


def _claim(folder: Path, identity: dict[str, Any]) -> None:
    """Another experiment's folds may have other names, but its tables would have the same."""
    earlier = _earlier_identity(folder)
    if earlier:
        require_same(folder, earlier, identity)
        for name in TABLES:
            adopt(folder / name)
        return
    for name in TABLES:
        require_replaceable(folder / name)
    write_file(folder / IDENTITY, json.dumps(identity, indent=2))


def _tested(target: Dataset, level: Level) -> str:
    scored, faceless = target.samples, target.faceless
    if level == "video":
        videos = {sample.recording: sample for sample in scored}
        lost = {sample.recording: sample for sample in faceless if sample.recording not in videos}
        scored, faceless = list(videos.values()), list(lost.values())
    return by_class(scored) + (f"; no face in {by_class(faceless)}" if faceless else "")


def _folder_name(name: str) -> str:
    safe = re.sub(r"[^\w-]", "_", name)[:80]
    return safe if safe == name else f"{safe}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"


def _figures(run: Run, level: Level, at_one_half: bool) -> Figures:
    ours = run.on_target(level, resamples=0)
    assert ours
    figures = {"Deployable HTER": ours.hter, "Deployable ACER": ours.acer}
    if at_one_half:
        figures["Deployable ACER at 0.5"] = measure(ours.scores, 0.5).acer
    figures |= {"Deployable EER": ours.eer, "Deployable AUC": ours.auc}
    best_eer = best_auc = None
    if ours.eer is not None and ours.auc is not None:
        best_eer, best_auc = min([*run.watched, (ours.eer, ours.auc)], key=lambda pair: (pair[0], -pair[1]))
    return figures | {"As in the literature: EER": best_eer, "As in the literature: AUC": best_auc}


def _describe(settings: TrainSettings, steps: set[int]) -> str:
    """The method and the recipe, with whatever departs from them."""
    usual = resolve({"recipe": settings.recipe, "method": settings.method})
    said_otherwise = ("backbone", "seed", "decision", "precision", *RESUMABLE)
    own = {name: value for name, value in dataclasses.asdict(settings).items() if name not in said_otherwise}
    length = f"{min(steps)} steps" if len(steps) == 1 else f"{min(steps)} to {max(steps)} steps"
    model = dataclasses.replace(settings, steps=max(steps)).description
    return "; ".join([model, f"{settings.recipe} recipe", length, *differences(own, dataclasses.asdict(usual))])
