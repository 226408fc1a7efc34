"""One self-contained HTML page for a run. It shows no face unless asked: reports get shared."""

import base64
import dataclasses
import io
from collections import defaultdict
from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path

import numpy as np
import torch
import yaml
from matplotlib.figure import Figure

from fas.data.samples import Sample
from fas.evaluation import Scores, read_scores
from fas.evaluation.metrics import Curve, measure, percent
from fas.files import write_file
from fas.labels import NAMES
from fas.media.stills import read_image
from fas.media.video import evenly_spaced
from fas.models.base import Model
from fas.report import plots
from fas.report.probes import learned_bins, probe
from fas.runs.checkpoint import TARGET_SCORES, VALIDATION_SCORES, Checkpoint, read_log

PROBED = 60  # frames of each class, from validation and from the target

STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1b1f24; background: white;
  max-width: 1080px; margin: auto; padding: 1rem }
h1, p { overflow-wrap: anywhere }
.figures { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(100%, 420px), 1fr)); gap: 1.5rem }
figure { margin: 0 } img { width: 100% } figcaption { color: #4a5560; font-size: .9rem }
.wide, pre { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .7rem; border-bottom: 1px solid #d8dee4; text-align: right; white-space: nowrap }
th:first-child, td:first-child { text-align: left }
.notice { background: #fff4d6; padding: .6rem 1rem; border-radius: 6px }
"""


def _table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    def line(tag: str, cells: Sequence[object]) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(str(cell))}</{tag}>' for cell in cells)}</tr>"

    return f"<div class=wide><table>{line('th', header)}{''.join(line('td', row) for row in rows)}</table></div>"


def _figure(figure: Figure, caption: str) -> str:
    figure.savefig(picture := io.BytesIO(), format="png", dpi=150)
    source = f"data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}"
    return f'<figure><img alt="{escape(caption)}" src="{source}"><figcaption>{escape(caption)}</figcaption></figure>'


def _summary(parts: dict[str, Scores], threshold: float) -> str:
    rows = []
    for name, scores in parts.items():
        for level in ("video", "frame") if any(scores.column("video")) else ("frame",):
            m = measure(scores.at(level), threshold)
            rates = map(percent, (m.auc, m.eer, m.hter, m.apcer, m.bpcer, m.acer))
            rows.append([f"{name}, by {level}", *rates, m.bonafide, m.attacks, m.bonafide_failures + m.attack_failures])
    return _table(["", "AUC", "EER", "HTER", "APCER", "BPCER", "ACER", "bona fide", "attacks", "no face"], rows)


def _errors(parts: dict[str, Scores], threshold: float) -> str:
    wrong = defaultdict(list)
    for name, scores in parts.items():
        for label, value, domain, kind in zip(
            scores.labels, scores.values, scores.column("domain"), scores.column("attack_type"), strict=True
        ):
            if not np.isnan(value):
                wrong[name, domain, (kind or "attack") if label else "bona fide"].append((value >= threshold) != label)
    rows = [[*key, len(flags), sum(flags), percent(sum(flags) / len(flags))] for key, flags in sorted(wrong.items())]
    return _table(["", "domain", "shown", "frames", "wrong", "rate"], rows)


def _inside(model: Model, parts: dict[str, Scores], faces: bool) -> Iterator[str]:
    samples: list[Sample] = []
    names: list[str] = []
    for name, scores in parts.items():
        for label in (0, 1):
            rows = np.flatnonzero((scores.labels == label) & ~np.isnan(scores.values))
            paths = [scores.column("path")[int(rows[i])] for i in evenly_spaced(len(rows), PROBED)]
            samples += [Sample(path, label) for path in paths if Path(path).is_file()]
            names += [name] * (len(samples) - len(names))
    if len(samples) < 4:
        yield "<p>t-SNE and attention maps need the run's validation or target crops, and there are too few here.</p>"
    else:
        found, labels = probe(model, samples), np.array([sample.label for sample in samples])
        yield _figure(plots.embedding(found.features, labels, names), "t-SNE of the class token.")
        groups = {name: rows for label, name in enumerate(NAMES) if len(rows := np.flatnonzero(labels == label))}
        means = [(name, found.attention[rows].mean(0), None) for name, rows in groups.items()]
        yield _figure(plots.attention(means), "The last block's attention, as the mean of each class. Red is high.")
        if faces:
            shown = [(name, rows[i]) for name, rows in groups.items() for i in evenly_spaced(len(rows), 2)]
            columns = [(name, found.attention[row], read_image(samples[row].path)) for name, row in shown]
            yield _figure(plots.attention(columns), "The same attention on single faces.")
    if histograms := learned_bins(model):
        yield _figure(
            plots.bins(*histograms), "The learned histogram bins: one dot for each channel and bin of each adapter."
        )


def write_report(
    run: Path, path: Path, device: torch.device, faces: bool = False, weights: str | None = None, notice: str = ""
) -> None:
    checkpoint = Checkpoint.read(run)
    settings, threshold = checkpoint.settings, checkpoint.threshold
    files = {"validation": run / VALIDATION_SCORES, "target": run / TARGET_SCORES}
    parts = {name: read_scores(file) for name, file in files.items() if file.exists()}
    figures = (
        [_figure(plots.losses(lines, checkpoint.step), "Losses. The auxiliary one is TSR, times lambda.")]
        if (lines := read_log(run))
        else []
    )
    if curves := {name: curve for name, scores in parts.items() if (curve := Curve(scores)).both_classes}:
        figures += [
            _figure(plots.roc(curves), "ROC, by frame."),
            _figure(plots.det(curves), "DET, by frame. Rates of zero lie on the axes."),
        ]
    figures += [
        _figure(plots.distributions(scores, threshold), f"Scores of the {name} frames.")
        for name, scores in parts.items()
    ]
    inside = _inside(checkpoint.build("auto", "auto", device, weights), parts, faces)

    title = escape(f"fas run: {run.resolve().name}")
    about = (
        f"{settings.method} on {settings.backbone_name}, trained on {', '.join(checkpoint.domains)}. "
        f"The checkpoint is step {checkpoint.step}, and a score of {threshold:.4g} or more is an attack "
        f"({checkpoint.threshold_source}). "
        "Validation data chose the checkpoint, so only the target's figures say how the model does on new data."
    )
    shared_settings = dataclasses.asdict(dataclasses.replace(settings, weights=None)) | {
        "crop": dataclasses.asdict(checkpoint.crop)
    }
    write_file(
        path,
        f"""<!doctype html>
<html lang=en><meta charset=utf-8><meta name=viewport content="width=device-width, initial-scale=1">
<meta http-equiv=Content-Security-Policy content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{title}</title><style>{STYLE}</style>
<h1>{title}</h1>{f"<p class=notice>{escape(notice)}</p>" if notice else ""}<p>{escape(about)}</p>
<h2>Results</h2>{_summary(parts, threshold) if parts else "<p>This run has no validation or target scores.</p>"}
<h2>Curves</h2><div class=figures>{"".join(figures)}</div>
<h2>Errors by domain and attack type</h2>{_errors(parts, threshold)}
<h2>Inside the model</h2><div class=figures>{"".join(inside)}</div>
<h2>Settings</h2><pre>{escape(yaml.safe_dump(shared_settings, sort_keys=False))}</pre></html>
""",
    )
