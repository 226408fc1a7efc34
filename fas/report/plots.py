"""The figures of reports and comparisons."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from scipy.special import logit, ndtr, ndtri

from fas.evaluation.metrics import Curve
from fas.evaluation.scores import Scores
from fas.labels import NAMES

CLASS_COLOURS = ("#0072b2", "#d55e00")
LINE_COLOURS = (*CLASS_COLOURS, "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
LINE_STYLES = ("-", "--", "-.", ":")
NOT_LOSS_TERMS = ("step", "loss", "validation_eer", "target_eer", "target_auc")

Curves = Mapping[str, Sequence[Curve]]  # by name, one for each seed


def _axes(xlabel: str, ylabel: str) -> tuple[Figure, Any]:
    figure = Figure(figsize=(5, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel=xlabel, ylabel=ylabel)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _label(text: str) -> str:
    """Matplotlib reads text between dollars as a formula, and hides a label that starts with an underscore."""
    short = text if len(text) <= 44 else f"{text[:21]}\N{HORIZONTAL ELLIPSIS}{text[-22:]}"
    return short.replace("$", r"\$").lstrip("_")


def losses(lines: list[dict[str, Any]], kept_step: int) -> Figure:
    figure, axes = _axes("step", "loss")
    terms = [name for name in dict.fromkeys(name for line in lines for name in line) if name not in NOT_LOSS_TERMS]
    lowest = 1.0
    for name in terms or ["loss"]:
        logged = [line for line in lines if line.get(name) is not None]
        values = [line[name] for line in logged]
        if any(values):
            style = "o-" if name == "validation_loss" else "-"
            label = _label(name.replace("_", " "))
            axes.plot([line["step"] for line in logged], values, style, label=label, linewidth=1, markersize=3)
            lowest = min(lowest, *values)
    axes.axvline(kept_step, color="grey", linestyle=":", label="kept checkpoint")
    axes.set_yscale("linear" if lowest < 0 else "log")
    figure.legend(frameon=False, loc="outside lower center", ncols=2)
    return figure


def _overlay(figure: Figure, curves: Curves, place: Callable[[np.ndarray, np.ndarray], tuple[Any, Any]]) -> None:
    """A line for each name: its one curve, or the mean of its seeds' faint ones. `place` takes APCER and BPCER."""
    axes = figure.axes[0]
    for number, (name, seeds) in enumerate(curves.items()):
        if not seeds:
            continue
        colour = LINE_COLOURS[number % len(LINE_COLOURS)]
        apcer = seeds[0].apcer
        bpcer = seeds[0].bpcer
        if len(seeds) > 1:
            for curve in seeds:
                axes.plot(*place(curve.apcer, curve.bpcer), color=colour, alpha=0.3, linewidth=0.8)
            bpcer = np.concatenate([[1], ndtr(np.linspace(4, -4, 1000)), [0]])
            apcer = np.mean([np.interp(bpcer, curve.bpcer[::-1], curve.apcer[::-1]) for curve in seeds], axis=0)
        label = f"{_label(name)}, AUC {np.mean([curve.auc() for curve in seeds]):.3f}"
        style = LINE_STYLES[number % len(LINE_STYLES)]  # so that one curve cannot hide another
        axes.plot(*place(apcer, bpcer), style, color=colour, linewidth=2, label=label)
    figure.set_figheight(3.3 + 0.22 * sum(map(bool, curves.values())))
    figure.legend(frameon=False, loc="outside lower center")


def roc(curves: Curves) -> Figure:
    figure, axes = _axes("bona fide rejected (BPCER)", "attacks caught (1 - pooled APCER)")
    axes.plot([0, 1], [0, 1], ":", color="grey")
    _overlay(figure, curves, lambda apcer, bpcer: (bpcer, 1 - apcer))
    return figure


def _deviates(rates: np.ndarray) -> np.ndarray:
    return ndtri(rates.clip(0.001, 0.999))


def det(curves: Curves) -> Figure:
    figure, axes = _axes("pooled APCER (%)", "BPCER (%)")
    _overlay(figure, curves, lambda apcer, bpcer: (_deviates(apcer), _deviates(bpcer)))
    ticks = np.array([0.1, 1, 5, 20, 50, 80])
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_ticks(ndtri(ticks / 100), [f"{tick:g}" for tick in ticks])
    axes.set(xlim=(-3.2, 1.3), ylim=(-3.2, 1.3))
    return figure


def differences(paired: Sequence[tuple[str, float, tuple[float, float] | None]]) -> Figure:
    """Each is a name, a difference in HTER and its interval."""
    figure, axes = _axes("HTER difference (points)", "")
    figure.set_figheight(1.2 + 0.35 * len(paired))
    for row, (_, value, bounds) in enumerate(paired):
        if bounds:
            axes.hlines(row, 100 * bounds[0], 100 * bounds[1], color=LINE_COLOURS[0])
        axes.plot(100 * value, row, "o", color=LINE_COLOURS[0])
    axes.axvline(0, color="grey", linestyle=":")
    axes.set_yticks(range(len(paired)), [_label(name) for name, _, _ in paired], fontsize=8)
    axes.set_ylim(len(paired) - 0.5, -0.5)
    return figure


def distributions(scores: Scores, threshold: float) -> Figure:
    figure, axes = _axes("logit of the score", "frames")
    values = logit(scores.values.clip(1e-12, 1 - 1e-12))
    line = logit(np.clip(threshold, 1e-12, 1 - 1e-12))
    scored = ~np.isnan(values)
    edges = np.histogram_bin_edges(values[scored], 40)
    for label, name in enumerate(NAMES):
        axes.hist(values[scored & (scores.labels == label)], edges, alpha=0.65, color=CLASS_COLOURS[label], label=name)
    axes.axvline(line, color="black", linestyle="--", label=f"threshold {threshold:.3g}")
    figure.legend(frameon=False, loc="outside lower center", ncols=3)
    return figure


def embedding(features: np.ndarray, labels: np.ndarray, parts: Sequence[str]) -> Figure:
    from sklearn.manifold import TSNE

    points = TSNE(perplexity=min(30, (len(features) - 1) / 3), random_state=0).fit_transform(features)
    figure, axes = _axes("", "")
    for marker, part in zip("ox^", dict.fromkeys(parts), strict=False):
        for label, name in enumerate(NAMES):
            chosen = (labels == label) & (np.array(parts) == part)
            axes.scatter(*points[chosen].T, s=16, marker=marker, color=CLASS_COLOURS[label], label=f"{part}, {name}")
    axes.set(xticks=[], yticks=[])
    figure.legend(frameon=False, loc="outside lower center", ncols=2)
    return figure


def attention(columns: Sequence[tuple[str, np.ndarray, Image.Image | None]]) -> Figure:
    """Each column is a title, its two maps, and a face to lay them over if one may be shown."""
    figure = Figure(figsize=(5, 3.6), layout="constrained")
    grid = figure.subplots(2, len(columns), squeeze=False)
    for (title, maps, face), pair in zip(columns, grid.T, strict=True):
        pair[0].set_title(title, fontsize=10)
        for axes, weights in zip(pair, maps, strict=True):
            top = np.quantile(weights, 0.95)  # ViTs park much of their attention on a few empty patches
            if face:
                axes.imshow(face, extent=(0, 1, 0, 1))
            axes.imshow(
                weights,
                cmap="turbo",
                vmax=top,
                alpha=0.45 if face else 1,
                extent=(0, 1, 0, 1),
                interpolation="bilinear",
            )
            axes.set(xticks=[], yticks=[])
    for axes, query in zip(grid[:, 0], ("class token", "central patch"), strict=True):
        axes.set_ylabel(f"from the {query}", fontsize=9)
    return figure


def bins(centers: np.ndarray, widths: np.ndarray) -> Figure:
    figure, axes = _axes("centre", "width (larger is narrower)")
    depth = np.repeat(np.arange(len(centers)) // 2 + 1, centers.shape[1])
    figure.colorbar(axes.scatter(centers.ravel(), widths.ravel(), c=depth, s=12), label="block")
    axes.ticklabel_format(useOffset=False)
    axes.locator_params(axis="x", nbins=5)
    return figure
