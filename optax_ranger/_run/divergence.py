"""A rollback's check of a run, and what follows when it fails."""

import logging

from optax_ranger._checkpoint import processes
from optax_ranger._run.rollback import TrainingDiverged
from optax_ranger._run.training import Training


def given_up(training: Training, where: str) -> TrainingDiverged:
    """The error of a run that has used up its rollbacks."""
    stretches = training.stretches
    return TrainingDiverged(
        f"Training diverged {where}, after {stretches.failures - 1} rollbacks in a row. The good "
        f"checkpoints {[good.step for good in stretches.good]} are kept in "
        f"{training.options.folder}. Fix the cause and fork one with start_from, or raise "
        "Rollback's tries."
    )


def check(training: Training, is_last: bool) -> Exception | None:
    """Checks the steps since the last check, and rolls the state back if they have diverged.

    Returns:
        What the run has to raise once this step is saved, if anything.
    """
    stretches, step = training.stretches, training.step
    if (settings := stretches.settings) is None:
        return None
    if row := training.recorder.open_row():
        stretches(row)
    complaint, was_logged = processes.from_primary(
        lambda: (stretches.complaint(step), stretches.was_logged)
    )
    if spoiled := training.spoiled():
        complaint = f"the state's leaf {spoiled[0]} is not finite"
    failure = None
    if not was_logged and (is_last or step % settings.every == 0):
        failure = ValueError(
            f"Rollback watches the metric {settings.metric!r}, which was never logged. Call "
            f"run.log({settings.metric}=...) in the loop, or name another metric. "
            f"Step {step} is saved."
        )
    if complaint is None:
        # A check at the end leaves no trace, so that a run that is extended stays the same.
        if stretches.is_due(step):
            stretches.passed(step, training.data.epoch)
        return failure
    stretches.failed(step)
    restored = training.roll_back() if stretches.good else None
    if restored is None or stretches.has_given_up():
        return given_up(training, f"at step {step}, where {complaint}")
    training.recorder.note("rollback", restored)
    training.display.say(
        f"step {step}: {complaint}; going back to step {restored}", logging.WARNING
    )
    return failure
