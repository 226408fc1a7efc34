"""Turns images and videos into a folder of face crops. It resumes, and drops nothing silently.

manifest.csv    a row for each crop          crop.json       the settings, and the versions that ran
skipped.csv     what has no crop, and why    journal.jsonl   finished files, for resuming
crops/          lossless PNG
"""

import dataclasses
import hashlib
import importlib.metadata
import json
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fas.data.cropping import Outcome, crop_files
from fas.data.manifest import read_manifest
from fas.data.samples import Sample, as_columns, by_class, listing
from fas.errors import FasError
from fas.files import locked, read_text, write_file
from fas.media.folders import PREPARED_MARK
from fas.media.stills import is_video
from fas.progress import log, progress_bar
from fas.settings.crop import CropSettings
from fas.settings.fields import differences, from_dict
from fas.tables import write_table

FORMAT = 1
MANIFEST, SKIPPED, JOURNAL, CROPS = "manifest.csv", "skipped.csv", "journal.jsonl", "crops"
SETTINGS = PREPARED_MARK
NO_FACE = "no face"


def _crop_name(sample: Sample, frame: int) -> str:
    name = hashlib.sha256(os.fsencode(sample.path)).hexdigest()[:20]
    return f"{CROPS}/{name[:2]}/{name}-{frame}.png"


def _journal_key(sample: Sample) -> str:
    status = Path(sample.path).stat()
    return f"{sample.path} {status.st_size} {status.st_mtime_ns} {sample.box}"


def cache_folder() -> Path:
    return Path(os.environ.get("FAS_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fas"))


def prepared_folders(samples: Sequence[Sample]) -> list[Path]:
    """Where `prepare` wrote these crops, if it did. Their place tells, so a moved or filtered manifest counts too."""
    places = {tuple(sample.path.rsplit("/", 3)[:2]) for sample in samples}
    prepared = all(place[1:] == (CROPS,) and Path(place[0], SETTINGS).is_file() for place in places)
    return sorted(Path(place[0]) for place in places) if prepared else []


def read_crop_settings(folder: Path) -> CropSettings:
    try:
        stored = json.loads(read_text(folder / SETTINGS))
        if stored["format"] > FORMAT:
            raise FasError(f"{folder} was prepared by a newer fas (format {stored['format']}). Upgrade fas")
        return from_dict(CropSettings, stored["crop"])
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise FasError(f"{folder / SETTINGS} is damaged: {error}") from error


def prepare(
    samples: list[Sample], out: Path, settings: CropSettings, skip_bad: bool = False, workers: int | None = None
) -> Path:
    """Crops the largest face of each image and of each kept frame. Returns the new manifest's path.

    A frame with no face is left out and listed. Missing, repeated and unreadable files stop the work
    unless `skip_bad` is set.
    """
    out = out.resolve()
    if prepared_folders(samples):
        raise FasError("these crops are prepared already. Prepare their sources again instead")
    samples, skipped = _screen(samples)
    _require_tolerated(skipped, skip_bad)
    with locked(out, wait=True):
        _claim(out, settings, samples)
        outcomes = _crop_all(samples, out, settings, len(os.sched_getaffinity(0)) if workers is None else workers)
        unreadable = [
            (sample, outcome.error) for sample, outcome in zip(samples, outcomes, strict=True) if outcome.error
        ]
        _require_tolerated(unreadable, skip_bad)
        skipped += unreadable
        kept = []
        for sample, outcome in zip(samples, outcomes, strict=True):
            kept += [replace(_at(sample, i), path=_crop_name(sample, i), source=sample.path) for i in outcome.frames]
            skipped += [(_at(sample, i), NO_FACE) for i in outcome.faceless]
        write_table(
            out / SKIPPED, as_columns([sample for sample, _ in skipped]) | {"reason": [why for _, why in skipped]}
        )
        if not kept:
            raise FasError(
                f"no face was found in any file; see {out / SKIPPED}. If they are face crops already, pass --cropped"
            )
        write_table(out / MANIFEST, as_columns(kept))
    log.info(f"{by_class(kept)} crops are in {out}")
    if faceless := [sample for sample, why in skipped if why == NO_FACE]:
        log.info(f"No face in {by_class(faceless)} frames; {out / SKIPPED} lists them")
    if bad := [sample for sample, why in skipped if why != NO_FACE]:
        log.info(f"Left out {by_class(bad)} files that are missing, repeated or unreadable; {out / SKIPPED} lists them")
    if redetected := [sample for sample, outcome in zip(samples, outcomes, strict=True) if outcome.redetected]:
        log.info(f"The given boxes of {by_class(redetected)} files were unusable, so the detector ran on them")
    return out / MANIFEST


def _at(sample: Sample, frame: int) -> Sample:
    if not is_video(sample.path):
        return replace(sample, box="") if sample.box else sample
    return replace(sample, box="", frame=str(frame), video=sample.video or sample.path)


def _screen(samples: list[Sample]) -> tuple[list[Sample], list[tuple[Sample, str]]]:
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
    if not good:
        raise FasError(
            f"none of the {len(samples):,} files exists, such as {samples[0].path}. Give their folder with --root"
        )
    return good, bad


def _require_tolerated(bad: list[tuple[Sample, str]], skip_bad: bool) -> None:
    if bad and not skip_bad:
        kinds = Counter(
            why.partition(":")[0] if why.startswith(("missing", "listed")) else "unreadable" for _, why in bad
        )
        summary = ", ".join(f"{count:,} {kind}" for kind, count in kinds.items())
        raise FasError(
            f"some files cannot be used ({summary}). "
            f"Pass --skip-bad to go on without them:{listing([why for _, why in bad])}"
        )


def _claim(out: Path, settings: CropSettings, samples: list[Sample]) -> None:
    if (out / SETTINGS).exists():
        if changed := differences(dataclasses.asdict(read_crop_settings(out)), dataclasses.asdict(settings)):
            raise FasError(f"{out} holds crops made in another way ({'; '.join(changed)}). Choose another --out")
        earlier = {sample.source for sample in read_manifest(out / MANIFEST)} if (out / MANIFEST).exists() else set()
        if earlier and not out.is_relative_to(cache_folder().resolve()) and earlier.isdisjoint(s.path for s in samples):
            raise FasError(f"{out} holds the crops of other files, such as {min(earlier)}. Choose another --out")
        return
    if taken := [name for name in (MANIFEST, SKIPPED, JOURNAL) if (out / name).exists()]:
        raise FasError(f"{out} has a {taken[0]} that fas did not write. Choose another --out")
    packages = [
        name
        for name in ("facenet-pytorch", "pillow", "av", "torch")
        if any(importlib.metadata.distributions(name=name))
    ]
    versions = {name: importlib.metadata.version(name) for name in packages}
    write_file(
        out / SETTINGS,
        json.dumps({"format": FORMAT, "crop": dataclasses.asdict(settings), "versions": versions}, indent=2),
    )


def _read_journal(path: Path) -> dict[str, Outcome]:
    """Also drops a last line that a crash cut short."""
    content = path.read_bytes() if path.exists() else b""
    whole = content[: content.rfind(b"\n") + 1]
    if whole != content:
        os.truncate(path, len(whole))
    return {key: Outcome(*fields) for key, *fields in map(json.loads, whole.splitlines())}


def _crop_all(samples: list[Sample], out: Path, settings: CropSettings, workers: int) -> list[Outcome]:
    known, keys = _read_journal(out / JOURNAL), [_journal_key(sample) for sample in samples]

    def finished(sample: Sample, key: str) -> bool:
        return key in known and all((out / _crop_name(sample, frame)).exists() for frame in known[key].frames)

    todo = {key: sample for key, sample in zip(keys, samples, strict=True) if not finished(sample, key)}
    if todo:
        work = crop_files(list(todo.values()), settings, workers)
        with (
            (out / JOURNAL).open("a") as journal,
            progress_bar("Cropping", len(samples), "files", len(samples) - len(todo)) as advance,
        ):
            for (key, sample), (outcome, crops) in zip(todo.items(), work, strict=True):
                for frame, crop in zip(outcome.frames, crops, strict=True):
                    (path := out / _crop_name(sample, frame)).parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(crop)
                known[key] = outcome
                if not outcome.error:  # which is tried again next time
                    print(
                        json.dumps([key, outcome.frames, outcome.faceless, outcome.redetected]),
                        file=journal,
                        flush=True,
                    )
                advance()
    return [known[key] for key in keys]
