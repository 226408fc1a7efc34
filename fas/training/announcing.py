"""What a run says before its first step."""

from fas.data.samples import by_class
from fas.models.base import Model
from fas.ops.backends import select
from fas.progress import log
from fas.settings.training import TrainSettings
from fas.training.batches import Sampler
from fas.training.division import Division
from fas.training.record import Progress


def type_name(model: Model) -> str:
    """Of the backbone's products, and of what lies between them."""
    name = str(model.encoder.dtype).removeprefix("torch.")
    return f"int8 with {name}" if model.encoder.precision == "int8" else name


def announce(settings: TrainSettings, model: Model, data: Division, sampler: Sampler, progress: Progress) -> None:
    steps = settings.steps or 0
    count = sum(parameter.numel() for parameter in model.trainable().values())
    backend = select(settings.kernels, model.device, model.encoder.dtype)
    log.info(
        f"Recipe {settings.recipe}, {settings.method} on {settings.backbone}: {count:,} trainable weights, "
        f"{backend} kernels, {type_name(model)}, {model.device}"
    )
    log.info(
        f"Training on {by_class(data.training)} frames of {', '.join(sampler.domains)}"
        + (f", for {steps:,} steps of {sampler.size}" if steps else "")
    )
    if data.validation.samples:
        choosing = "" if data.validation_chooses else ", which choose nothing without --selection validation"
        log.info(f"Validating on {by_class(data.validation.samples)} frames{choosing}")
    elif settings.selection == "validation":
        log.info("No validation set covers both classes, so the last checkpoint is kept, with a threshold of 0.5")
    if sampler.size != sampler.asked:
        log.info(f"The batch is {sampler.size}, not {sampler.asked}, to balance domains and classes")
    for name in settings.ignored():
        log.warning(f"{name} has no effect with these other settings")
    for note in model.notes(sampler.layout.style) if steps else ():
        log.info(note)
    if progress.step == steps and progress.best_step is not None:
        log.info(f"The run is already at step {steps}")
    elif progress.step:
        log.info(f"Resuming at step {progress.step}")
        if progress.dtype not in (None, type_name(model)):
            log.warning(
                f"The run was in {progress.dtype} so far, and goes on in {type_name(model)}: that is what "
                f"--precision {settings.precision} means here"
            )
