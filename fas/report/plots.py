"""The report's figures."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from scipy.special import logit, ndtri

from fas.evaluation.metrics import Curve
from fas.evaluation.scores import Scores
from fas.labels import NAMES

CLASS_COLOURS = ("#0072b2", "#d55e00")


def _axes(xlabel: str, ylabel: str) -> tuple[Figure, Any]:
    figure = Figure(figsize=(5, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel=xlabel, ylabel=ylabel)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def losses(lines: list[dict[str, Any]], kept_step: int) -> Figure:
    figure, axes = _axes("step", "loss")
    for key, style in (("cross_entropy", "-"), ("auxiliary", "-"), ("validation_loss", "o-")):
        if points := [(line["step"], line[key]) for line in lines if line.get(key)]:
            axes.plot(*zip(*points, strict=True), style, label=key.replace("_", " "), linewidth=1, markersize=3)
    axes.axvline(kept_step, color="grey", linestyle=":", label="kept checkpoint")
    axes.set_yscale("log")
    figure.legend(frameon=False, loc="outside lower center", ncols=2)
    return figure


def roc(curves: Mapping[str, Curve]) -> Figure:
    figure, axes = _axes("bona fide rejected (BPCER)", "attacks caught (1 - pooled APCER)")
    for name, curve in curves.items():
        axes.plot(curve.bpcer, 1 - curve.apcer, label=f"{name}, AUC {curve.auc():.3f}")
    axes.plot([0, 1], [0, 1], ":", color="grey")
    axes.legend(frameon=False)
    return figure


def det(curves: Mapping[str, Curve]) -> Figure:
    figure, axes = _axes("pooled APCER (%)", "BPCER (%)")
    for name, curve in curves.items():
        axes.plot(*(ndtri(rate.clip(0.001, 0.999)) for rate in (curve.apcer, curve.bpcer)), label=name)
    ticks = np.array([0.1, 1, 5, 20, 50, 80])
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_ticks(ndtri(ticks / 100), [f"{tick:g}" for tick in ticks])
    axes.set(xlim=(-3.2, 1.3), ylim=(-3.2, 1.3))
    axes.legend(frameon=False)
    return figure


def distributions(scores: Scores, threshold: float) -> Figure:
    figure, axes = _axes("logit of the score", "frames")
    values, line = (logit(np.clip(value, 1e-12, 1 - 1e-12)) for value in (scores.values, threshold))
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
    for marker, part in zip("ox", dict.fromkeys(parts), strict=False):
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
