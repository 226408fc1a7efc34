"""fas metrics and fas report."""

import math
from pathlib import Path

from fas.cli.printing import Species, print_metrics
from fas.errors import FasError
from fas.files import require_distinct
from fas.settings.source import Level


def metrics(
    scores: Path,
    /,
    threshold: float | None = None,
    dev: Path | None = None,
    level: Level = "video",
    json: bool = False,
    species: Species = "attack_type",
    resamples: int | None = None,
    bonafide_label: int | None = None,
) -> None:
    """Prints the metrics of a score file: ours, where a high score means attack, or bob's.

    Args:
        scores: A CSV file with label and score columns.
        threshold: In the file's own terms. By default 0.5, if the scores are probabilities of attack.
        dev: Instead, take the threshold at this score file's EER.
        level: A video's score is the mean of its frames'.
        json: Print one JSON object, with rates as fractions.
        species: The column that tells attack types apart.
        resamples: For the intervals. By default 1000, or none past 100,000 scores.
        bonafide_label: Where labels are numbers, the one that means bona fide.
    """
    from fas.evaluation import eer_threshold, read_scores
    from fas.progress import log

    if threshold is not None and (dev or not math.isfinite(threshold)):
        raise FasError("--threshold takes a finite number, and cannot go with --dev")
    found = read_scores(scores, bonafide_label)
    if dev:
        development = read_scores(dev, bonafide_label)
        if development.from_bob != found.from_bob:
            raise FasError(f"only one of {scores} and {dev} is in bob's form, so their scores point opposite ways")
        if (threshold := eer_threshold(development.at(level))) is None:
            raise FasError(f"{dev} has no EER threshold: it needs both classes, and scores that differ")
    elif threshold is not None and found.from_bob:  # bob accepts a score that equals the threshold
        threshold = math.nextafter(-threshold, math.inf)
    elif threshold is None and not (found.from_bob or (found.values < 0).any() or (found.values > 1).any()):
        threshold = 0.5
    if threshold is None:
        log.info("These scores are not probabilities of attack, so the rates at a threshold need --threshold or --dev")
    if resamples is None and len(found.values) > 100_000:
        log.info("Intervals take a while for so many scores. Ask for them with --resamples 1000")
        resamples = 0
    print_metrics(found, threshold, level, species, 1000 if resamples is None else resamples, json)


def report(
    run: Path, /, out: Path | None = None, faces: bool = False, device: str = "auto", weights: str | None = None
) -> None:
    """Writes one self-contained HTML page about a run.

    Args:
        run: A run folder.
        out: The page. By default RUN/report.html.
        faces: Include pictures of faces. Most data sets forbid sharing them.
        device: cpu, cuda, cuda:1 and so on.
        weights: A local file of the backbone's weights, instead of a download.
    """
    from fas.report.page import write_report
    from fas.runs.processes import choose_device

    if not run.is_dir():
        raise FasError(f"{run} is not a run folder")
    require_distinct(out := out or run / "report.html", *run.glob("*.safetensors"))
    write_report(run, out, choose_device(device), faces, weights)
    print(out)
