"""fas evaluate and fas calibrate."""

import dataclasses
import json as json_format
from pathlib import Path

from fas.cli.parsing import Running, Runtime, Source
from fas.cli.printing import Species, print_calibration, print_evaluation
from fas.settings.source import Level, SourceSettings, Split


def evaluate(
    run: Path,
    manifest: Path,
    /,
    level: Level = "video",
    domain: str | None = None,
    split: Split | None = None,
    scores: Path | None = None,
    bob: bool = False,
    json: bool = False,
    species: Species = "attack_type",
    resamples: int = 1000,
    runtime: Running = Runtime(),
    reading: Source = SourceSettings(),
) -> None:
    """Scores a manifest, and prints the metrics at the run's own threshold.

    Args:
        run: A run folder, or its model file.
        manifest: Prepared or raw.
        level: Count videos, each scored as predict scores it, or single frames.
        domain: Only this domain's rows.
        split: Only these rows. By default the test split where there is one, and otherwise all.
        scores: Write each frame's score to this CSV file.
        bob: Write it in bob's form, where a high score means bona fide.
        json: Print one JSON object, with rates as fractions.
        species: The column that tells attack types apart.
        resamples: For the intervals. 0 skips them.
    """
    from fas.runs import evaluating

    found = evaluating.evaluate(
        run,
        manifest,
        level=level,
        domain=domain,
        split=split,
        scores=scores,
        bob=bob,
        species=species,
        resamples=resamples,
        **vars(runtime),
        **vars(reading),
    )
    print_evaluation(found, json)


def calibrate(
    run: Path,
    manifest: Path,
    /,
    apcer: float | None = None,
    bpcer: float | None = None,
    save: bool = False,
    level: Level = "video",
    domain: str | None = None,
    split: Split | None = None,
    json: bool = False,
    runtime: Running = Runtime(),
    reading: Source = SourceSettings(),
) -> None:
    """Finds the threshold for an APCER or a BPCER, or with neither the one that errs least, and says what it costs.

    Args:
        run: A run folder, or its model file.
        manifest: Prepared or raw. What the run was trained on is left out.
        apcer: How often any attack type may be missed, as a fraction such as 0.01.
        bpcer: Instead, how often live people may be rejected. Live clips alone will do.
        save: Make it the run's threshold, for predict, evaluate and export.
        level: Whether verdicts will be on videos or on single frames.
        domain: Only this domain's rows.
        split: Only these rows. By default the dev split where there is one.
        json: Print one JSON object.
    """
    from fas.runs import evaluating

    found = evaluating.calibrate(
        run,
        manifest,
        apcer,
        bpcer=bpcer,
        save=save,
        level=level,
        domain=domain,
        split=split,
        **vars(runtime),
        **vars(reading),
    )
    if json:
        print(json_format.dumps(dataclasses.asdict(found) | {"saved": save}))
        return
    print_calibration(found)
    print(f"Saved in {run}" if save else "The run is unchanged. Add --save to use this threshold")
