"""From files to their frames: a row for each crop, and one for each thing that has none. Nothing is dropped unsaid."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from fas.data import format_1
from fas.data.cropping import FileRecord, FrameRecord
from fas.data.samples import FIELDS, Sample, as_columns, by_class, listing
from fas.data.store import content_keys, crop_missing, has_crops, read_settings
from fas.errors import FasError
from fas.faces import finding
from fas.files import adopt, read_text
from fas.progress import log
from fas.settings.crop import CropSettings
from fas.tables import read_table, write_table
from fas.threads import cpu_count

SKIPPED = "skipped.csv"
NO_FACE = "no face"  # begins the reason of a frame; any other reason is a file's

Skipped = list[tuple[Sample, str]]


@dataclass(frozen=True)
class Frames:
    kept: list[list[Sample]]  # for each file. Paths are relative to the folder
    skipped: Skipped


def screen(samples: list[Sample]) -> tuple[list[Sample], Skipped]:
    """Sets missing and repeated files aside."""
    labels: dict[str, int] = {}
    good, bad = [], []
    for sample in samples:
        if (readable := sample.path.encode(errors="replace").decode()) != sample.path:
            raise FasError(f"the name of {readable} is not UTF-8, so no manifest can hold it. Rename the file")
        if sample.path in labels:
            if labels[sample.path] != sample.label:
                raise FasError(f"{sample.path} is listed both as bona fide and as an attack")
            bad.append((sample, f"listed twice: {sample.path}"))
        elif not Path(sample.path).is_file():
            bad.append((sample, f"missing: {sample.path}"))
        else:
            good.append(sample)
        labels[sample.path] = sample.label
    return good, bad


def require_some(good: list[Sample], samples: list[Sample]) -> None:
    if not good:
        raise FasError(
            f"none of the {len(samples):,} files exists, such as {samples[0].path}. Give their folder with --root"
        )


def require_tolerated(bad: Skipped, skip_bad: bool) -> None:
    if not bad or skip_bad:
        return
    reasons = [why for _, why in bad]
    kinds = Counter(why.partition(":")[0] if why.startswith(("missing", "listed")) else "unreadable" for why in reasons)
    summary = ", ".join(f"{count:,} {kind}" for kind, count in kinds.items())
    raise FasError(f"some files cannot be used ({summary}). Pass --skip-bad to go on without them:{listing(reasons)}")


def crop_frames(
    samples: list[Sample], folder: Path, settings: CropSettings, skip_bad: bool, workers: int | None = None
) -> Frames:
    """Crops what the folder lacks. The caller holds its lock."""
    records = _records(samples, folder, settings, cpu_count() if workers is None else workers)
    files = list(zip(samples, records, strict=True))
    skipped = [(sample, record.error) for sample, record in files if record.error]
    require_tolerated(skipped, skip_bad)
    kept = []
    for sample, record in files:
        kept.append([_row(sample, record, frame) for frame in record.frames if frame.faces])
        skipped += [(_row(sample, record, frame), _why(frame)) for frame in record.frames if not frame.faces]
    if redetected := [sample for sample, record in files if record.redetected]:
        log.info(f"The given boxes of {by_class(redetected)} files were unusable, so the detector ran on them")
    if damaged := [f"{sample.path}: {record.damage}" for sample, record in files if record.damage]:
        log.warning(f"These videos are damaged. Their frames are kept, but they get no verdict:{listing(damaged, 10)}")
    return Frames(kept, skipped)


def write_skipped(folder: Path, skipped: Skipped) -> None:
    path = folder / SKIPPED
    adopt(path)
    write_table(path, as_columns([sample for sample, _ in skipped]) | {"reason": [why for _, why in skipped]})
    if faceless := [sample for sample, why in skipped if why.startswith(NO_FACE)]:
        log.info(f"No face in {by_class(faceless)} frames; {path} lists them")
    if bad := [sample for sample, why in skipped if not why.startswith(NO_FACE)]:
        log.info(f"Left out {by_class(bad)} files that are missing, repeated or unreadable; {path} lists them")


def read_skipped(folder: Path) -> Skipped:
    path = folder / SKIPPED
    if not path.exists() or read_text(path).strip().count("\n") < 1:
        return []
    table = read_table(path, ("path", "label", "reason"))
    columns = [table.labels(None) if name == "label" else table.column(name) for name in FIELDS]
    return list(zip(map(Sample, *columns), table.column("reason"), strict=True))


def no_face_anywhere(folder: Path) -> FasError:
    return FasError(
        f"no face was found in any file; see {folder / SKIPPED}. If they are face crops already, pass --cropped"
    )


def _records(samples: list[Sample], folder: Path, settings: CropSettings, workers: int) -> list[FileRecord]:
    is_format_1 = read_settings(folder)[0] == 1
    known = format_1.journal_records(samples, folder) if is_format_1 else {}
    known = {path: record for path, record in known.items() if has_crops(folder, record)}
    if rest := [sample for sample in samples if sample.path not in known]:
        keys = content_keys(rest, folder)
        records = crop_missing(rest, keys, folder, settings, workers)
        if is_format_1:
            records = format_1.with_old_names(records, folder, keys)
        known.update(zip((sample.path for sample in rest), records, strict=True))
    return [known[sample.path] for sample in samples]


def _row(sample: Sample, record: FileRecord, frame: FrameRecord) -> Sample:
    changes = {"path": frame.crop, "source": sample.path} if frame.faces else {}
    if record.is_clip:
        changes |= {"frame": str(frame.number), "video": sample.video or sample.path}
    return replace(sample, box="", **changes)  # type: ignore[arg-type]


def _why(frame: FrameRecord) -> str:
    return NO_FACE if frame.reason in ("", finding.NO_FACE) else f"{NO_FACE}: {frame.reason}"
