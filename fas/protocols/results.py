"""A protocol's results as Markdown, LaTeX and CSV."""

import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fas.files import write_file
from fas.protocols.typeset import as_latex, as_markdown, mean, mean_and_spread
from fas.tables import write_table

Figures = dict[str, float | None]  # of one run, as fractions

LEGEND = (
    "Deployable: checkpoint and threshold chosen without the target. As in the literature: the target's own "
    "EER, which papers call HTER, at the checkpoint that is best on the target."
)


@dataclass(frozen=True)
class FoldResult:
    name: str
    tested: str
    fingerprint: str
    runs: list[Figures]  # one for each seed


@dataclass(frozen=True)
class Results:
    protocol: str  # with any extra source in its name
    model: str
    level: str
    folds: list[FoldResult]
    paper: str
    published: dict[str, dict[str, float]]

    def _published(self, fold: str) -> dict[str, float]:
        return {f"Published {name}": value for name, value in self.published.get(fold, {}).items()}

    def caption(self) -> str:
        seeds = len(self.folds[0].runs)
        spread = f"mean ± deviation over {seeds} seeds" if seeds > 1 else "one seed"
        paper = (
            f" Published: copied from {self.paper}, for the paper's full model and data; not measured here."
            if self.paper
            else ""
        )
        return f"{self.protocol}: {self.model}. Percent, at {self.level} level, {spread}. {LEGEND}{paper}"

    def rows(self) -> list[list[str]]:
        """A header, a row for each fold, and their mean. One undefined figure makes its mean undefined."""
        names = list(self.folds[0].runs[0])
        papers = [self._published(fold.name) for fold in self.folds]
        quoted = list(dict.fromkeys(name for paper in papers for name in paper))
        rows = [["Fold", *names, *quoted, "Tested", "Population"]]
        for fold, paper in zip(self.folds, papers, strict=True):
            ours = [mean_and_spread([run[name] for run in fold.runs]) for name in names]
            theirs = [f"{paper[name]:.2f}" if paper else "" for name in quoted]
            rows.append([fold.name, *ours, *theirs, fold.tested, fold.fingerprint])
        seeds = list(zip(*(fold.runs for fold in self.folds), strict=True))
        means = [mean_and_spread([mean([run[name] for run in runs]) for runs in seeds]) for name in names]
        quoted_means = [
            f"{statistics.mean(paper[name] for paper in papers):.2f}" if all(papers) else "" for name in quoted
        ]
        return [*rows, ["Mean", *means, *quoted_means, "", ""]]

    def markdown(self) -> str:
        return as_markdown(self.caption(), self.rows())

    def latex(self) -> str:
        return as_latex(self.caption(), self.rows(), ends_with_mean=True)

    def write(self, folder: Path) -> None:
        write_file(folder / "results.md", self.markdown())
        write_file(folder / "results.tex", self.latex())
        records: list[dict[str, Any]] = [
            {"protocol": self.protocol, "model": self.model, "fold": fold.name, "run": number, "level": self.level}
            | {name: None if value is None else 100 * value for name, value in run.items()}
            | self._published(fold.name)
            | {"tested": fold.tested, "population": fold.fingerprint}
            for fold in self.folds
            for number, run in enumerate(fold.runs)
        ]
        names = dict.fromkeys(name for record in records for name in record)
        write_table(folder / "results.csv", {name: [record.get(name) for record in records] for name in names})
