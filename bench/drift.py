"""How many of a trained run's verdicts change in bf16 and in int8, against fp32, on a prepared manifest's frames.

int8 meets its target if it changes no more verdicts than bf16 does, plus one in 500. A processor without bf16 is
allowed only the one in 500.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from report import Row, options, publish
from scipy.special import logit

from fas.data.dataset import open_dataset
from fas.evaluation import measure
from fas.models.precision import compute_dtype
from fas.runs.checkpoint import Checkpoint
from fas.runs.scoring import score
from fas.settings.source import SourceSettings

FRAMES_A_SPARE_VERDICT = 500


def drift(run: Path, manifest: Path, every: int, device: torch.device) -> list[Row]:
    checkpoint = Checkpoint.read(run)
    view, decision = checkpoint.settings.view, checkpoint.settings.decision
    data = open_dataset([manifest], SourceSettings(), checkpoint.crop, view)
    data = replace(data, samples=data.samples[::every], faceless=[])
    exact = score(checkpoint.build("auto", "fp32", device), data, view, decision)
    judged = ~np.isnan(exact.values)
    expected = exact.values[judged]
    rows: dict[str, Row] = {}
    precisions = ["bf16"] if compute_dtype("auto", device) is torch.bfloat16 else []
    precisions.append("int8" if device.type == "cpu" else "fp16")
    for precision in precisions:
        scores = score(checkpoint.build("auto", precision, device), data, view, decision)
        found = scores.values[judged]
        changed = (found >= checkpoint.threshold) != (expected >= checkpoint.threshold)
        margin_changes = np.abs(logit(found) - logit(expected))
        rows[precision] = {
            "run": run.name,
            "backbone": checkpoint.settings.backbone_name,
            "precision": precision,
            "frames": len(expected),
            "verdicts changed": int(changed.sum()),
            "allowed": None,
            "mean change of margin": float(margin_changes.mean()),
            "largest change of margin": float(margin_changes.max()),
            "largest change of score": float(np.abs(found - expected).max()),
            "AUC": measure(scores).auc,
            "fp32 AUC": measure(exact).auc,
        }
    if "int8" in rows:
        by_bf16 = rows["bf16"]["verdicts changed"] if "bf16" in rows else 0
        rows["int8"]["allowed"] = by_bf16 + len(expected) // FRAMES_A_SPARE_VERDICT
    return list(rows.values())


if __name__ == "__main__":
    parser = options(__doc__)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="score only every Nth frame")
    given = parser.parse_args()
    rows = [row for run in given.runs for row in drift(run, given.manifest, given.every, given.device)]
    publish("drift", rows, given)
