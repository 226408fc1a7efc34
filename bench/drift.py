"""How far a trained run's scores move in bf16 and in int8, from the fp32 reference, on a manifest's frames."""

from pathlib import Path

import numpy as np
from report import Row, options, publish

from fas.data.dataset import open_dataset
from fas.evaluation import measure
from fas.runs.checkpoint import Checkpoint
from fas.runs.scoring import score
from fas.settings.source import SourceSettings

if __name__ == "__main__":
    parser = options(__doc__)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("runs", type=Path, nargs="+")
    given = parser.parse_args()
    rows: list[Row] = []
    for run in given.runs:
        checkpoint = Checkpoint.read(run)
        view, decision = checkpoint.settings.view, checkpoint.settings.decision
        data = open_dataset([given.manifest], SourceSettings(), checkpoint.crop, view)
        exact = score(checkpoint.build("reference", "fp32", given.device), data, view, decision)
        for precision in ("bf16", "int8") if given.device.type == "cpu" else ("bf16", "fp16"):
            found = score(checkpoint.build("auto", precision, given.device), data, view, decision)
            change = np.abs(found.values - exact.values)
            flipped = (found.values >= checkpoint.threshold) != (exact.values >= checkpoint.threshold)
            rows.append(
                {
                    "backbone": checkpoint.settings.backbone_name,
                    "precision": precision,
                    "frames": len(data.samples),
                    "mean change": float(np.nanmean(change)),
                    "largest change": float(np.nanmax(change)),
                    "verdicts changed": int(flipped.sum()),
                    "AUC": measure(found).auc,
                    "fp32 AUC": measure(exact).auc,
                }
            )
    publish("drift", rows, given)
