"""A run's progress, and its safe keeping in the run folder."""

import dataclasses
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor

from fas.errors import FasError, requiring_extra
from fas.files import write_file
from fas.runs.folder import CONFIG, LOG, MODEL, STATE, read_log, read_tensors, write_tensors
from fas.settings.fields import differences
from fas.settings.training import RESUMABLE, TrainSettings


@dataclass
class Progress:
    """All that a resumed run needs, beside its tensors."""

    identity: dict[str, Any]  # what a repeated command must not change
    step: int = 0
    best_step: int | None = None
    best_loss: float | None = None
    threshold: float = 0.5
    scaler: dict[str, Any] = field(default_factory=dict)


Groups = dict[str, dict[str, Tensor]]  # "weights", "best" and "adam"


def recipe(settings: TrainSettings) -> dict[str, Any]:
    return {name: value for name, value in dataclasses.asdict(settings).items() if name not in RESUMABLE}


def read_state(folder: Path, identity: dict[str, Any]) -> tuple[Progress, Groups] | None:
    """The folder's earlier progress, if it is this very run's. Anything else there is refused."""
    if not (folder / STATE).exists():
        if taken := [name for name in (CONFIG, LOG, MODEL) if (folder / name).exists()]:
            raise FasError(f"{folder} has a {taken[0]} but no {STATE} to resume from. Choose another --out")
        return None
    tensors, facts = read_tensors(folder / STATE)
    del facts["format"]
    progress = Progress(**facts)
    if not progress.step and not (folder / MODEL).exists():  # it never got going, so there is nothing to lose
        return None
    require_same(folder, progress.identity, identity)
    groups: Groups = {"weights": {}, "best": {}, "adam": {}}
    for path, tensor in tensors.items():
        group, _, name = path.partition("/")
        groups[group][name] = tensor
    return progress, groups


def require_same(folder: Path, stored: dict[str, Any], identity: dict[str, Any]) -> None:
    if changed := differences({name: value for name, value in stored.items() if name in identity}, identity):
        raise FasError(f"{folder} holds another run: its {'; its '.join(changed)}. Choose another --out")


class Recorder:
    """Writes the run folder. Only one process of a team has one."""

    def __init__(self, folder: Path, settings: TrainSettings) -> None:
        self.folder, self.settings = folder, settings
        self.board: Any = None
        if settings.tensorboard:
            with requiring_extra("tensorboard", "--tensorboard"):
                from torch.utils.tensorboard import SummaryWriter
            self.open_board = SummaryWriter

    def begin(self, step: int) -> None:
        """Steps that were logged after the last save will be taken again, so their lines go."""
        write_file(self.folder / CONFIG, yaml.safe_dump(dataclasses.asdict(self.settings), sort_keys=False))
        write_file(
            self.folder / LOG,
            "".join(f"{json.dumps(line)}\n" for line in read_log(self.folder) if line["step"] <= step),
        )
        if self.settings.tensorboard:
            self.board = self.open_board(self.folder / "tensorboard", purge_step=step + 1)

    def log(self, lines: list[dict[str, Any]]) -> None:
        try:
            with (self.folder / LOG).open("a") as file:
                file.writelines(f"{json.dumps(line)}\n" for line in lines)
        except OSError as error:
            raise FasError(
                f"could not write {self.folder / LOG}: {error.strerror}. The last checkpoint is intact"
            ) from error
        for line in lines:
            for name, value in line.items():
                if self.board and name != "step" and value is not None:
                    self.board.add_scalar(name, value, line["step"])

    def save(self, progress: Progress, groups: Groups) -> None:
        tensors = {f"{group}/{name}": tensor for group, named in groups.items() for name, tensor in named.items()}
        if not all(torch.isfinite(tensor).all() for tensor in tensors.values()):
            raise FasError(
                f"the weights are not finite at step {progress.step}. "
                "The last good checkpoint is kept. Try a lower --lr, with a new --out"
            )
        if (self.folder / LOG).exists():
            with (self.folder / LOG).open("rb") as file:
                os.fsync(file.fileno())
        write_tensors(self.folder / STATE, tensors, dataclasses.asdict(progress))
        if self.board:
            self.board.flush()
