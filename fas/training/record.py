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
from fas.evaluation import Scores, write_scores
from fas.files import PART, adopt, remove_file, require_replaceable, write_file
from fas.progress import log
from fas.runs.checkpoint import Checkpoint
from fas.runs.folder import (
    CONFIG,
    LOG,
    MODEL,
    STATE,
    TARGET_SCORES,
    VALIDATION_SCORES,
    read_log,
    read_tensors,
    write_tensors,
)
from fas.settings.fields import differences
from fas.settings.recipes import from_format_1, read_config, resolve
from fas.settings.training import RESUMABLE, TrainSettings

SCORE_FILES = (VALIDATION_SCORES, TARGET_SCORES)


@dataclass
class Progress:
    """All that a resumed run needs, beside its tensors."""

    identity: dict[str, Any]  # what a repeated command must not change
    step: int = 0
    best_step: int | None = None
    best_loss: float | None = None
    threshold: float = 0.5
    scaler: dict[str, Any] = field(default_factory=dict)
    optimizer: dict[str, Any] = field(default_factory=dict)  # its plain numbers
    watched: list[list[float]] = field(default_factory=list)  # the target's EER and AUC at each validation
    dtype: str | None = None  # of the latest step, since `auto` means another on another device
    began_in_format: int = 2  # format 1 split and recognised its data by paths


@dataclass
class State:
    progress: Progress
    tensors: dict[str, dict[str, Tensor]]  # by group: weights, best, average, and adam for any optimiser


def fixed_settings(settings: TrainSettings) -> dict[str, Any]:
    """Those that a repeated command must not change, as they come back from JSON."""
    values = {name: value for name, value in dataclasses.asdict(settings).items() if name not in RESUMABLE}
    return json.loads(json.dumps(values))


def identity_from_format_1(identity: dict[str, Any]) -> dict[str, Any]:
    """Settings that came later have their `paper` values."""
    return fixed_settings(resolve(from_format_1({}))) | identity


def read_state(folder: Path) -> State | None:
    """The folder's earlier progress, if it has any."""
    if not (folder / STATE).exists():
        return None
    tensors, facts = read_tensors(folder / STATE)
    if facts.pop("format") == 1:
        lines = [line for line in read_log(folder) if line["step"] <= facts["step"]]
        facts["watched"] = [[li["target_eer"], li["target_auc"]] for li in lines if li.get("target_eer") is not None]
        facts["identity"] = identity_from_format_1(facts["identity"])
        facts["identity"]["crop"]["context"] = 0.0
        facts["began_in_format"] = 1
    state = State(Progress(**facts), {"weights": {}, "best": {}, "average": {}, "adam": {}})
    if not state.progress.step and not (folder / MODEL).exists():  # it never got going, so there is nothing to lose
        return None
    for path, tensor in tensors.items():
        group, _, name = path.partition("/")
        state.tensors[group][name] = tensor
    return state


def require_same(folder: Path, stored: dict[str, Any], identity: dict[str, Any]) -> None:
    changed = differences({name: value for name, value in stored.items() if name in identity}, identity)
    if changed:
        raise FasError(f"{folder} holds another run: its {'; its '.join(changed)}. Choose another --out")


class Recorder:
    """Writes the run folder. Only the first rank has one."""

    def __init__(self, folder: Path, settings: TrainSettings) -> None:
        self.folder = folder
        self.settings = settings
        self.board: Any = None
        if settings.tensorboard:
            with requiring_extra("tensorboard", "--tensorboard"):
                from torch.utils.tensorboard import SummaryWriter
            self.open_board = SummaryWriter
        if (folder / STATE).exists():
            for name in (CONFIG, *SCORE_FILES):
                adopt(folder / name)
        else:
            for name in (CONFIG, LOG, MODEL, *SCORE_FILES):
                if (folder / name).exists():
                    raise FasError(f"{folder} has a {name} but no {STATE} to resume from. Choose another --out")
        self.written = Checkpoint.read(folder) if (folder / MODEL).exists() else None

    def begin(self, step: int) -> None:
        """Steps that were logged after the last save will be taken again, so their lines go."""
        if step < (self.settings.steps or 0):  # found out now, and not after hours of training
            for name in SCORE_FILES:
                require_replaceable(self.folder / name)
        if not self._config_is_current():
            write_file(self.folder / CONFIG, yaml.safe_dump(dataclasses.asdict(self.settings), sort_keys=False))
        lines = [line for line in read_log(self.folder) if line["step"] <= step]
        write_file(self.folder / LOG, "".join(f"{json.dumps(line)}\n" for line in lines), force=True)
        if self.settings.tensorboard:
            self.board = self.open_board(self.folder / "tensorboard", purge_step=step + 1)

    def _config_is_current(self) -> bool:
        """A user may have edited the file, for `--config`, and left comments in it."""
        try:
            return resolve(read_config(self.folder / CONFIG)) == self.settings
        except FasError:
            return False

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

    def save_state(self, state: State) -> None:
        tensors = {
            f"{group}/{name}": tensor for group, named in state.tensors.items() for name, tensor in named.items()
        }
        if not all(torch.isfinite(tensor).all() for tensor in tensors.values()):
            raise FasError(
                f"the weights are not finite at step {state.progress.step}. "
                "What was last saved is kept. Try a lower --lr, with a new --out"
            )
        if (self.folder / LOG).exists():
            with (self.folder / LOG).open("rb") as file:
                os.fsync(file.fileno())
        write_tensors(self.folder / STATE, tensors, dataclasses.asdict(state.progress))
        if self.board:
            self.board.flush()

    def save_model(self, checkpoint: Checkpoint) -> None:
        """An unchanged model is left alone, since its threshold may have been calibrated since."""
        earlier = self.written
        if earlier and earlier.step == checkpoint.step:
            return
        if earlier and earlier.calibrated:
            self._keep_calibrated(earlier)
            checkpoint = checkpoint.without_calibration_of(f"step {earlier.step}")
        elif earlier and earlier.lost_calibration:
            checkpoint = checkpoint.without_calibration_of(earlier.lost_calibration)
        for name in SCORE_FILES:  # the earlier model's
            remove_file(self.folder / name)
        checkpoint.write(self.folder / MODEL)
        self.written = dataclasses.replace(checkpoint, path=self.folder / MODEL)

    def _keep_calibrated(self, earlier: Checkpoint) -> None:
        copy = self.folder / f"model-step-{earlier.step}.safetensors"
        write_file(copy, (self.folder / MODEL).read_bytes())
        log.warning(
            f"The threshold of {earlier.threshold:.4g} was calibrated for step {earlier.step}, and does not hold for "
            f"newer weights. That model is kept as {copy}. Run `fas calibrate` again for the new one"
        )

    def save_scores(self, name: str, scores: Scores) -> None:
        """Without their splits: they are one population, of which `fas metrics` would otherwise take a part."""
        columns = {column: cells for column, cells in scores.columns.items() if column != "split"}
        write_scores(self.folder / name, dataclasses.replace(scores, columns=columns), kind=PART)
