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
            cefa or wmca; or s-adapter-csv, flip-txt or ssdg-json; or yolo, lcc-fasd or nuaa.
        workers: Processes. By default one for each CPU.
    """
    from fas.data.prepare import prepare as prepare_folder

    print(prepare_folder(source, out, crop, layout=layout, workers=workers, **vars(reading)))


def check(manifest: Path, /, sheet: Path | None = None, reading: Source = SourceSettings()) -> int:
    """Counts what a manifest holds, and lists its problems. The status is 1 if there are any.

    Args:
        manifest: Prepared or raw. With --skip-bad, files that cannot be used are counted but are no problem.
        sheet: Where to write the contact sheet. By default beside the crops, since it shows faces.
    """
    from fas.data.check import Count
    from fas.data.check import check as check_manifest
    from fas.data.samples import listing

    found = check_manifest(manifest, reading, sheet)
    header = [field.name.replace("_", " ") for field in dataclasses.fields(Count)]
    rows = [["" if value is None else value for value in dataclasses.astuple(count)] for count in found.counts]
    print_table([header, *rows])
    print(f"The contact sheet is {found.sheet}")
    if not found.problems:
        print("No problem found")
        return 0
    print(f"Problems:{listing([printable(problem) for problem in found.problems], 1000)}")
    return 1
