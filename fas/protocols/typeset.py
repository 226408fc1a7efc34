"""A table of text as Markdown and as LaTeX. The first row is the header."""

import re
import statistics
from collections.abc import Sequence

Rows = Sequence[Sequence[str]]

_MARKDOWN = re.compile(r"[\\`*|<>\[\]&~$]|(?<![^\W_])_|_(?![^\W_])")  # an underscore inside a word is harmless
_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "[": "{[}",
    "*": "{*}",
}


def mean(values: Sequence[float | None]) -> float | None:
    """One undefined figure makes the mean undefined."""
    defined = [value for value in values if value is not None]
    return statistics.mean(defined) if len(defined) == len(values) else None


def deviation(values: Sequence[float | None]) -> float | None:
    defined = [value for value in values if value is not None]
    return statistics.stdev(defined) if len(defined) == len(values) > 1 else None


def mean_and_spread(fractions: Sequence[float | None]) -> str:
    """In percent."""
    centre = mean(fractions)
    spread = deviation(fractions)
    if centre is None:
        return "undefined"
    return f"{100 * centre:.2f}" + ("" if spread is None else f" ± {100 * spread:.2f}")


def _one_line(text: str) -> str:
    return " ".join(text.split())


def as_markdown(caption: str, rows: Rows, notes: Sequence[str] = ()) -> str:
    def text(cell: str) -> str:
        return _MARKDOWN.sub(r"\\\g<0>", _one_line(cell))

    header, *body = ([text(cell) for cell in row] for row in rows)
    lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body)]
    below = ["", *(f"- {text(note)}" for note in notes)] if notes else []
    return "\n".join([text(caption), "", *lines, *below, ""])


def as_latex(caption: str, rows: Rows, ends_with_mean: bool) -> str:
    def text(cell: str) -> str:
        return _one_line(cell).translate(str.maketrans(_LATEX))

    header, *body = (" & ".join(map(text, row)) + r" \\" for row in rows)
    if ends_with_mean:
        body.insert(-1, r"\midrule")
    lines = [
        "% Needs booktabs and graphicx.",
        r"\begin{table*}",
        rf"\caption{{{text(caption)}}}",
        r"\resizebox{\textwidth}{!}{%",
        rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}",
        r"\toprule",
        header,
        r"\midrule",
        *body,
        r"\bottomrule",
        r"\end{tabular}}",
        r"\end{table*}",
    ]
    return "\n".join([*lines, ""])
