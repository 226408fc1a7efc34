"""fas metrics, fas report and fas compare."""

import dataclasses
from pathlib import Path

from fas.cli.parsing import Running, Runtime, Source
from fas.cli.printing import Species, print_evaluation, print_table
from fas.settings.source import Level, Polarity, SourceSettings, Split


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
    run: Path,
    manifest: Path | None = None,
    /,
    out: Path | None = None,
    domain: str | None = None,
    split: Split | None = None,
    faces: bool = False,
    runtime: Running = Runtime(),
    reading: Source = SourceSettings(),
) -> None:
    """Writes one self-contained HTML page about a run.

    Args:
        run: A run folder.
        manifest: New data to report on, prepared or raw.
        out: The page. By default RUN/report.html.
        domain: Only this domain's rows of the manifest.
        split: Only these rows of it. By default the test split where there is one, and otherwise all.
        faces: Include pictures of faces. Most data sets forbid sharing them.
    """
    from fas.report.page import write_report

    options = dataclasses.asdict(runtime) | dataclasses.asdict(reading)
    print(write_report(run, out, data=manifest, domain=domain, split=split, faces=faces, **options))


def compare(
    runs: list[Path],
    /,
    out: Path,
    data: Path | None = None,
    level: Level | None = None,
    domain: str | None = None,
    split: Split | None = None,
    resamples: int = 1000,
    runtime: Running = Runtime(),
    reading: Source = SourceSettings(),
) -> None:
    """Compares runs or protocols in one table, as Markdown, LaTeX and CSV, and on one HTML page.

    Args:
        runs: Run folders or protocol folders. The first is the baseline. Runs that differ only in seed are one entry.
        out: Folder for comparison.md, .tex, .csv and .html.
        data: Score every run on this manifest, instead of reading the scores of its own target.
        level: By default video, or what the protocol reports.
        domain: Only this domain's rows of --data.
        split: Only these rows of it. By default the test split where there is one, and otherwise all.
        resamples: For the intervals. 0 skips them.
    """
    from fas.report import comparing

    options = dataclasses.asdict(runtime) | dataclasses.asdict(reading)
    found = comparing.compare(
        runs, out, data=data, level=level, domain=domain, split=split, resamples=resamples, **options
    )
    print_table(found.rows())
    print(f"\n{found.caption()}\nThe tables and the page are in {out}")
