"""fas metrics and fas report."""

from pathlib import Path

from fas.cli.printing import Species, print_evaluation
from fas.errors import FasError
from fas.files import require_distinct
from fas.settings.source import Level, Polarity, Split


def metrics(
    scores: Path,
    /,
    threshold: float | None = None,
    dev: Path | None = None,
    level: Level = "video",
    split: Split | None = None,
    json: bool = False,
    species: Species = "attack_type",
    resamples: int | None = None,
    bonafide_label: int | None = None,
    high: Polarity | None = None,
) -> None:
    """Prints the metrics of a score file: ours, where a high score means attack, or bob's.

    Args:
        scores: A CSV file with label and score columns.
        threshold: In the file's own terms. By default 0.5, if the scores are probabilities.
        dev: Instead, take the threshold at this score file's EER: on its dev split, where it has several.
        level: A video's score is the mean of its frames'.
        split: Only these rows. Of several splits, by default test, or else dev.
        json: Print one JSON object, with rates as fractions.
        species: The column that tells attack types apart.
        resamples: For the intervals. By default 1000, or none past 100,000 scores.
        bonafide_label: Where labels are numbers, the one that means bona fide.
        high: What a high score means. By default attack, and in bob's files bonafide.
    """
    from fas.evaluation import summarise_file

    found = summarise_file(
        scores,
        threshold,
        dev=dev,
        level=level,
        split=split,
        species=species,
        resamples=resamples,
        bonafide_label=bonafide_label,
        high=high,
    )
    print_evaluation(found, json)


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
