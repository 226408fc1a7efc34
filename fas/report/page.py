"""One self-contained HTML page for a run. It shows no face unless asked: reports get shared."""

import dataclasses
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from matplotlib.figure import Figure

from fas.data.dataset import manifest_file
from fas.data.samples import Sample
from fas.errors import FasError
from fas.evaluation import summarise
from fas.evaluation.metrics import Curve, percent
from fas.evaluation.uncertainty import span
from fas.files import adopt, require_distinct, require_replaceable, write_file
from fas.labels import NAMES
from fas.media.clips import evenly_spaced
from fas.media.stills import read_image
from fas.models.base import Model
from fas.report import html, plots
from fas.report.probes import learned_bins, probe
from fas.runs.checkpoint import Checkpoint
from fas.runs.findings import Findings, new_findings, stored_findings
from fas.runs.folder import TARGET_SCORES, VALIDATION_SCORES, read_log
from fas.runs.processes import choose_device
from fas.runs.scoring import at_level
from fas.settings.fields import from_dict
from fas.settings.source import Level, SourceSettings, Split
from fas.settings.training import TrainSettings

KIND = "report"
PROBED = 60  # frames of each class, from each part
VALIDATION, TARGET, GIVEN = "validation", "target", "given data"

Parts = dict[str, Findings]
Place = str | os.PathLike[str]
Captioned = Iterator[tuple[Figure, str]]


def write_report(
    run: Place,
    out: Place | None = None,
    *,
    data: Place | None = None,
    domain: str | None = None,
    split: Split | None = None,
    faces: bool = False,
    notice: str = "",
    kernels: str = "auto",
    precision: str = "auto",
    device: str = "auto",
    weights: Place | None = None,
    **reading: Any,
) -> Path:
    """Returns the page's path. The keywords are the flags of `fas report`.

    Args:
        data: a manifest or folder to score, beside what the run scored itself.
        notice: a warning for the top of the page.
        reading: how to read `data`, as in `SourceSettings`.
    """
    folder = Path(run)
    if not folder.is_dir():
        raise FasError(f"{folder} is not a run folder")
    if data is None and (domain or split):
        raise FasError("--domain and --split choose rows of a manifest, so they need one")
    source = from_dict(SourceSettings, reading)
    checkpoint = Checkpoint.read(folder)
    path = Path(out) if out else folder / "report.html"
    require_distinct(path, *folder.glob("*.safetensors"), *([manifest_file(data)] if data else []))
    if out is None and _is_report(path):  # perhaps of format 1, which kept no record of its files
        adopt(path)
    require_replaceable(path, KIND)
    model = checkpoint.build(kernels, precision, choose_device(device), os.fspath(weights) if weights else None)
    parts = {}
    for name, file in ((VALIDATION, folder / VALIDATION_SCORES), (TARGET, folder / TARGET_SCORES)):
        if file.exists():
            parts[name] = stored_findings(checkpoint, file, check=name == TARGET)
    if data:
        parts[GIVEN] = new_findings(checkpoint, model, data, source, domain, split)

    sections = [html.notice(notice)] if notice else []
    sections += [html.paragraph(_about(checkpoint)), html.heading("Results"), *_results(checkpoint, parts)]
    if curves := list(_curves(checkpoint, parts, read_log(folder))):
        sections += [html.heading("Curves"), html.figures(curves)]
    if parts:
        sections += [html.heading("Errors by domain and attack type"), _errors(parts, checkpoint.threshold)]
    if inside := list(_inside(model, checkpoint.settings, parts, faces)):
        sections += [html.heading("Inside the model"), html.figures(inside)]
    sections += [html.heading("Settings"), html.verbatim(_settings(checkpoint))]
    write_file(path, html.page(f"fas run: {folder.resolve().name}", sections), KIND)
    return path


def _is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return b"<title>fas run: " in file.read(1000)


def _about(checkpoint: Checkpoint) -> str:
    settings = checkpoint.settings
    sentences = [f"The model is {settings.description}."]
    if checkpoint.adapted:
        sentences.append("It was adapted from another run.")
    if checkpoint.domains:
        sentences.append(f"It learned from {', '.join(checkpoint.domains)}.")
    choices = {
        "validation loss": f"The checkpoint is step {checkpoint.step}, which had the least validation loss.",
        "last step": f"The checkpoint is the last step, {checkpoint.step}.",
        "the user's own loop": "Its weights were trained outside fas.",
    }
    if settings.steps != 0:
        sentences.append(choices.get(checkpoint.chosen_by, f"The checkpoint is step {checkpoint.step}."))
    sentences.append(f"A score of {checkpoint.threshold:.4g} or more is an attack ({checkpoint.threshold_source}).")
    return " ".join(sentences)


def _results(checkpoint: Checkpoint, parts: Parts) -> Iterator[str]:
    if parts:
        yield _summary(checkpoint, parts)
    if VALIDATION in parts:
        yield html.paragraph(
            "The validation frames were set aside from the source data"
            + (", and chose the checkpoint" if checkpoint.chosen_by == "validation loss" else "")
            + ", so their figures do not say how the model does on a new camera."
        )
    if set(parts) <= {VALIDATION}:
        yield html.paragraph("This run has no scores of test data. `fas report RUN MANIFEST` adds some.")
    for name, found in parts.items():
        if found.never_seen:
            yield html.paragraph(f"The run never saw the {name}: no picture, recording or named subject is shared.")
        for caveat in found.caveats:
            yield html.notice(f"{name.capitalize()}: {caveat}.")


def _summary(checkpoint: Checkpoint, parts: Parts) -> str:
    rows: list[list[object]] = [
        ["", "AUC", "EER", "HTER", "its 95% interval", "APCER", "BPCER", "ACER", "bona fide", "attacks", "no score"]
    ]
    for name, part in parts.items():
        levels: list[Level] = ["video", "frame"] if any(part.scores.column("video")) else ["frame"]
        for level in levels:
            scores = at_level(part.scores, level, checkpoint.settings.decision)
            found = summarise(
                scores, checkpoint.threshold, level, resamples=1000 if len(scores.values) < 20_000 else 200
            )
            bounds = found.intervals["hter"]
            row: list[object] = [f"{name}, by {level}", *map(percent, (found.auc, found.eer, found.hter))]
            row += [span(bounds) if bounds else "", *map(percent, (found.apcer, found.bpcer, found.acer))]
            rows.append([*row, found.bonafide, found.attacks, found.bonafide_failures + found.attack_failures])
    return html.table(rows)


def _errors(parts: Parts, threshold: float) -> str:
    shown: Counter[tuple[str, str, str]] = Counter()
    wrong: Counter[tuple[str, str, str]] = Counter()
    for name, part in parts.items():
        scores = part.scores
        domains = scores.column("domain")
        kinds = scores.column("attack_type")
        for row in np.flatnonzero(~np.isnan(scores.values)).tolist():
            is_attack = bool(scores.labels[row])
            key = name, domains[row], (kinds[row] or "attack") if is_attack else "bona fide"
            shown[key] += 1
            wrong[key] += bool(scores.values[row] >= threshold) != is_attack
    rows = [[*key, count, wrong[key], percent(wrong[key] / count)] for key, count in sorted(shown.items())]
    return html.table([["", "domain", "shown", "frames", "wrong", "rate"], *rows])


def _curves(checkpoint: Checkpoint, parts: Parts, log: list[dict[str, Any]]) -> Captioned:
    if log:
        yield plots.losses(log, checkpoint.step), "The terms of the loss, as weighted and named by the method."
    every = {name: Curve(part.scores) for name, part in parts.items()}
    if curves := {name: [curve] for name, curve in every.items() if curve.both_classes}:
        yield plots.roc(curves), "ROC, by frame."
        yield plots.det(curves), "DET, by frame. Rates of zero lie on the axes."
    for name, part in parts.items():
        yield plots.distributions(part.scores, checkpoint.threshold), f"Scores of each frame: {name}."


def _inside(model: Model, settings: TrainSettings, parts: Parts, faces: bool) -> Captioned:
    samples: list[Sample] = []
    names: list[str] = []
    for name, part in parts.items():
        for label in range(len(NAMES)):
            own = [sample for sample in part.samples if sample.label == label]
            chosen = [Sample(own[place].crop_path(settings.view), label) for place in evenly_spaced(len(own), PROBED)]
            samples += chosen
            names += [name] * len(chosen)
    if len(samples) >= 4:
        found = probe(model, samples)
        labels = np.array([sample.label for sample in samples])
        yield plots.embedding(found.features, labels, names), "t-SNE of the encoder's features."
        classes = {NAMES[label]: np.flatnonzero(labels == label) for label in np.unique(labels)}
        means = [(name, found.attention[rows].mean(0), None) for name, rows in classes.items()]
        yield plots.attention(means), "The last block's attention, as the mean of each class. Red is high."
        if faces:
            shown = [(name, rows[place]) for name, rows in classes.items() for place in evenly_spaced(len(rows), 2)]
            columns = [(name, found.attention[row], read_image(samples[row].path)) for name, row in shown]
            yield plots.attention(columns), "The same attention on single faces."
    histograms = learned_bins(model)
    if histograms and settings.steps != 0:
        yield plots.bins(*histograms), "The learned histogram bins: one dot for each channel and bin of each adapter."


def _settings(checkpoint: Checkpoint) -> str:
    """Without the path of the weights, which may name its owner."""
    settings = dataclasses.asdict(checkpoint.settings) | {"weights": None, "crop": dataclasses.asdict(checkpoint.crop)}
    return yaml.safe_dump(settings, sort_keys=False)
