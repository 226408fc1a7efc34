"""Results on standard output, for people or as JSON."""

import json
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from fas.evaluation import Calibration, Evaluation

Species = Literal["attack_type", "instrument"]


def printable(text: str) -> str:
    """A file's name must not be able to move the cursor or fake a line."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def print_table(rows: Iterable[Sequence[object]]) -> None:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def print_evaluation(found: "Evaluation", as_json: bool = False) -> None:
    from fas.evaluation.metrics import percent

    if as_json:
        print(json.dumps(found.as_dict()))
        return
    at = "no threshold" if found.threshold is None else f"threshold {found.threshold:.6g}"
    print(f"{found.bonafide:,} bona fide and {found.attacks:,} attack {found.level}s, at {at}")
    names = {"auc": "AUC", "eer": "EER", "hter": "HTER", "apcer": "APCER, worst type", "bpcer": "BPCER", "acer": "ACER"}
    rows = [(name, percent(getattr(found, key)), _interval(found.intervals[key])) for key, name in names.items()]
    details = {f"APCER of {kind}": rate for kind, rate in found.apcer_by_type.items()}
    details |= {f"BPCER at APCER {100 * float(limit):g}%": rate for limit, rate in found.bpcer_at_apcer.items()}
    details["TPR at 1% FPR, attack positive"] = found.attack_tpr_at_1pct_fpr
    details["TPR at 1% FPR, bona fide positive"] = found.bonafide_tpr_at_1pct_fpr
    print_table([*rows, *((name, percent(rate), "") for name, rate in details.items())])
    if found.bonafide_failures or found.attack_failures:
        print(
            f"Not in these rates: {found.bonafide_failures:,} bona fide "
            f"and {found.attack_failures:,} attack {found.level}s with no score (no face)"
        )


def print_calibration(found: "Calibration") -> None:
    from fas.evaluation.metrics import percent

    print(f"Threshold {found.threshold!r}")
    if found.apcer is not None:
        print(f"APCER {percent(found.apcer)}, {_interval(found.apcer_interval)}")
    print(f"BPCER {percent(found.bpcer)}, {_interval(found.bpcer_interval)}")
    print(printable(found.statement))


def _interval(bounds: tuple[float, float] | None) -> str:
    from fas.evaluation.uncertainty import span

    return f"95% interval {span(bounds)}" if bounds else ""
