"""fas evaluate and fas calibrate."""

import dataclasses
import json as json_format
from pathlib import Path

from fas.cli.parsing import Running, Runtime, Source
from fas.cli.printing import Species, print_metrics
from fas.errors import FasError
from fas.files import locked, require_distinct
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
        run: A run folder.
        manifest: Prepared or raw.
        level: A video's score is the mean of its frames'.
        domain: Only this domain's rows.
        split: Only these rows. By default the test split where there is one, and otherwise all.
        scores: Write each frame's score to this CSV file.
        bob: Write it in bob's form, where a high score means bona fide.
        json: Print one JSON object, with rates as fractions.
        species: The column that tells attack types apart.
        resamples: For the intervals. 0 skips them.
    """
    from fas.data.dataset import open_dataset
    from fas.evaluation import write_scores
    from fas.progress import log
    from fas.runs.scoring import score
    from fas.runs.seen import trained_on

    if bob and not scores:
        raise FasError("--bob is a form of the --scores file, so it needs one")
    if scores:
        require_distinct(scores, manifest, manifest / "manifest.csv", run, *run.glob("*.safetensors"))
    detector = runtime.load(run)
    data = open_dataset([manifest], reading, detector.crop).select(domain, split)
    if seen := sum(map(trained_on(run), data.samples)):
        log.warning(
            f"The run was trained on {seen:,} of these {len(data.samples):,} frames, so the figures are too good"
        )
    found = score(detector.model, data)
    if scores:
        write_scores(scores, found, bob)
    print_metrics(found, detector.threshold, level, species, resamples, json)


def calibrate(
    run: Path,
    manifest: Path,
    /,
    apcer: float,
    save: bool = False,
    level: Level = "video",
    domain: str | None = None,
    split: Split | None = None,
    json: bool = False,
    runtime: Running = Runtime(),
    reading: Source = SourceSettings(),
) -> None:
    """Finds the threshold at which every attack type is missed at most so often, and what that costs.

    Args:
        run: A run folder.
        manifest: Prepared or raw. Files that the run was trained on are left out.
        apcer: As a fraction, such as 0.01.
        save: Make it the run's threshold, for predict, evaluate and export.
        level: Whether verdicts will be on videos or on single frames.
        domain: Only this domain's rows.
        split: Only these rows. By default the dev split where there is one.
        json: Print one JSON object.
    """
    from fas.data.dataset import open_dataset
    from fas.evaluation import calibrate as find_threshold
    from fas.evaluation.metrics import percent
    from fas.progress import log
    from fas.runs.scoring import score
    from fas.runs.seen import trained_on

    if save and not run.is_dir():
        raise FasError("--save needs the run's folder")
    detector, seen = runtime.load(run), trained_on(run)
    checkpoint = detector.checkpoint
    data = open_dataset([manifest], reading, detector.crop).select(domain, split, usual="dev")
    if count := sum(map(seen, data.samples)):
        log.info(f"Leaving out {count:,} of {len(data.samples):,} frames, which the run was trained on")
    found = find_threshold(score(detector.model, data.where(lambda sample: not seen(sample))).at(level), apcer)
    if save:
        with locked(run):
            source = f"calibrated for an APCER of {apcer:g}, by {level}"
            dataclasses.replace(checkpoint, threshold=found.threshold, threshold_source=source).write(run)
    if json:
        print(json_format.dumps(dataclasses.asdict(found) | {"saved": save}))
        return
    print(f"Threshold {found.threshold!r}")
    for name, rate, (low, high) in (
        ("APCER", found.apcer, found.apcer_interval),
        ("BPCER", found.bpcer, found.bpcer_interval),
    ):
        print(f"{name} {percent(rate)}, 95% interval {percent(low)} to {percent(high)}")
    print(
        f"Saved in {run}, in place of {checkpoint.threshold!r}"
        if save
        else "The run is unchanged. Add --save to use this threshold"
    )
