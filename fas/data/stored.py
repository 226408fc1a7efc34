"""Gives rows of prepared crops what their folders know of them: their faces, and their content."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fas.data import format_1
from fas.data.samples import Content, Sample, StoredFace
from fas.data.store import INDEX, crop_folders, crop_name, key_of, read_index, read_settings
from fas.errors import FasError


def describe(rows: Sequence[Sample], with_context: bool) -> tuple[list[Sample], list[Sample]]:
    """The rows in their order, and apart from them those that lack a crop."""
    places: dict[Path, list[int]] = defaultdict(list)
    for place, folder in enumerate(crop_folders(rows)):
        assert folder
        places[folder].append(place)
    described = list(rows)
    for folder, members in places.items():
        found = _describe_in(folder, [rows[place] for place in members], with_context)
        for place, sample in zip(members, found, strict=True):
            described[place] = sample
    whole, missing = [], []
    for sample in described:
        if all(map(os.path.exists, sample.crop_paths())):
            whole.append(sample)
        else:
            missing.append(sample)
    return whole, missing


def _describe_in(folder: Path, rows: list[Sample], with_context: bool) -> list[Sample]:
    records = read_index(folder, (key_of(row.path) for row in rows))
    frames = {frame.crop: frame for record in records.values() for frame in record.frames}
    unknown = [row.path for row in rows if crop_name(row.path) not in frames and Path(row.path).exists()]
    if unknown and read_settings(folder)[0] > 1:
        raise FasError(f"{folder / INDEX} does not describe {unknown[0]}. Run `fas prepare` again")
    contents = dict(zip(unknown, format_1.read_contents(unknown, folder), strict=True)) if unknown else {}
    described = []
    for row in rows:
        if frame := frames.get(crop_name(row.path)):
            key = key_of(row.path)
            content = Content(int(key[:14], 16), frame.pixels, frame.look, records[key].is_clip)
            faces = frame.faces if with_context else (StoredFace(),) * len(frame.faces)
            described.append(replace(row, faces=faces, content=content, damage=records[key].damage))
        else:
            described.append(replace(row, content=contents.get(row.path)))
    return described
