"""fas prepare and fas check."""

import dataclasses
from pathlib import Path

from fas.cli.parsing import Source
from fas.cli.printing import print_table, printable
from fas.settings.crop import CropSettings
from fas.settings.source import SourceSettings


def prepare(
    source: Path,
    /,
    out: Path,
    layout: str | None = None,
    workers: int | None = None,
    reading: Source = SourceSettings(),
    crop: CropSettings = CropSettings(),
) -> None:
    """Crops the faces of images and videos. Repeat the command to resume it.

    Args:
        source: A manifest, a folder with a folder for each class, an official download, or a list file.
        out: Folder for manifest.csv and the crops.
        layout: oulu-npu, casia-fasd, replay-attack, msu-mfsd, siw-m, siw-mv2, celeba-spoof, casia-surf,
            cefa or wmca; or s-adapter-csv, flip-txt or ssdg-json.
        workers: Processes. By default one for each core.
    """
    from fas.data.layouts import read_source
    from fas.data.prepare import prepare as crop_faces
    from fas.data.samples import by_class
    from fas.progress import log

    samples = read_source(source, reading, layout, crop.frames)
    log.info(f"Found {by_class(samples)} files, of {len({sample.recording for sample in samples}):,} recordings")
    if reading.cropped or all(sample.box in ("whole", "trim") for sample in samples):
        crop = dataclasses.replace(crop, detector="none")
    print(crop_faces(samples, out, crop, reading.skip_bad, workers))


def check(manifest: Path, /, sheet: Path | None = None, reading: Source = SourceSettings()) -> int:
    """Counts what a manifest holds, and lists its problems. The status is 1 if there are any.

    Args:
        manifest: Prepared or raw.
        sheet: Where to write the contact sheet. By default beside the crops, since it shows faces.
    """
    from fas.data.check import Count, inspect, write_contact_sheet
    from fas.data.dataset import open_dataset
    from fas.data.prepare import prepared_folders
    from fas.data.samples import listing
    from fas.files import require_distinct

    data = open_dataset([manifest], dataclasses.replace(reading, skip_bad=True))
    counts, problems = inspect(data)
    header = [field.name.replace("_", " ") for field in dataclasses.fields(Count)]
    print_table(
        [header, *(["" if value is None else value for value in dataclasses.astuple(count)] for count in counts)]
    )
    sheet = sheet or prepared_folders(data.samples)[0] / "contact-sheet.png"
    require_distinct(sheet, manifest)
    write_contact_sheet(data.samples, sheet)
    print(f"The contact sheet is {sheet}")
    print(f"Problems:{listing([printable(problem) for problem in problems], 1000)}" if problems else "No problem found")
    return int(bool(problems))
