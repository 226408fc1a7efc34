"""`fas.compare`: one table and one page of several runs or protocols."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from fas.errors import FasError, require_choice
from fas.evaluation.metrics import Curve
from fas.files import locked, require_replaceable, write_file
from fas.progress import log
from fas.protocols.comparison import Comparison, compare_entries
from fas.protocols.entries import find_entries
from fas.report import html, plots
from fas.runs.checkpoint import Checkpoint
from fas.runs.findings import Findings, new_findings
from fas.runs.processes import choose_device
from fas.settings.fields import from_dict
from fas.settings.source import Level, SourceSettings, Split
from fas.tables import write_table

KIND = "comparison"
FORMS = ("md", "tex", "csv", "html")

Place = str | os.PathLike[str]


def compare(
    runs: Sequence[Place],
    out: Place,
    *,
    data: Place | None = None,
    level: Level | None = None,
    domain: str | None = None,
    split: Split | None = None,
    resamples: int = 1000,
    kernels: str = "auto",
    precision: str = "auto",
    device: str = "auto",
    weights: Place | None = None,
    **reading: Any,
) -> Comparison:
    """Writes comparison.md, .tex, .csv and .html into `out`. The keywords are the flags of `fas compare`.

    Args:
        runs: run folders and protocol folders. The first is the baseline.
        data: a manifest or folder to score every run on, instead of each one's own target.
        reading: how to read it, as in `SourceSettings`.
    """
    paths = [Path(runs)] if isinstance(runs, str | os.PathLike) else [Path(run) for run in runs]
    if not paths:
        raise FasError("name the runs or protocol folders to compare")
    if level is not None:
        require_choice("level", level, ("video", "frame"))
    if data is None and (domain or split):
        raise FasError("--domain and --split choose rows of --data, so they need it")
    source = from_dict(SourceSettings, reading)
    files = {form: Path(out, f"comparison.{form}") for form in FORMS}
    for file in files.values():
        require_replaceable(file, KIND)

    def scorer(checkpoint: Checkpoint) -> Findings:
        assert data is not None
        model = checkpoint.build(kernels, precision, choose_device(device), os.fspath(weights) if weights else None)
        return new_findings(checkpoint, model, data, source, domain, split)

    comparison = compare_entries(find_entries(paths, None if data is None else scorer), level, resamples)
    for warning in comparison.warnings:
        log.warning(warning)
    page = _page(comparison)
    with locked(Path(out)):
        write_file(files["md"], comparison.markdown(), KIND)
        write_file(files["tex"], comparison.latex(), KIND)
        write_table(files["csv"], comparison.columns(), KIND)
        write_file(files["html"], page, KIND)
    return comparison


def _page(comparison: Comparison) -> str:
    parts = [
        *map(html.notice, comparison.warnings),
        *map(html.paragraph, comparison.descriptions),
        html.heading("Results"),
        html.paragraph(comparison.caption()),
        html.table(comparison.rows()),
        html.heading("Curves"),
        html.figures(_figures(comparison)),
    ]
    return html.page("fas comparison", parts)


def _figures(comparison: Comparison) -> Iterator[tuple[Figure, str]]:
    entries = list(dict.fromkeys(line.entry for line in comparison.lines))
    for fold in dict.fromkeys(line.fold for line in comparison.lines):
        curves: dict[str, list[Curve]] = {entry: [] for entry in entries}  # so that each keeps its colour
        for line in comparison.lines:
            if line.fold == fold:
                curves[line.entry] = [curve for curve in map(Curve, line.scores) if curve.both_classes]
        if any(curves.values()):
            about = f"on {fold}, by {comparison.level}"
            yield plots.roc(curves), f"ROC {about}. With several seeds, the bold line is their mean."
            yield plots.det(curves), f"DET {about}. Rates of zero lie on the axes."
    paired = [
        (f"{line.entry} on {line.fold}", line.difference.hter, line.difference.interval)
        for line in comparison.lines
        if line.difference and line.difference.hter is not None
    ]
    if paired:
        yield plots.differences(paired), "Paired differences in HTER from each fold's first entry, with 95% intervals."
