"""Settings that change in mid-run. The workers save at the end of a phase, and others go on with the next one's."""

from raytrain.config.plan import ALL_STEPS
from raytrain.config.schema.experiment import Experiment
from raytrain.config.sweep.variants import varied


def phase_after(experiment: Experiment, step: int) -> tuple[Experiment, range]:
    """The experiment as it is for the next step, and its `Plan.phase`. Raises `ExperimentError`."""
    begun = [phase for phase in experiment.train.phases if phase.after <= step]
    coming = [phase.after for phase in experiment.train.phases if phase.after > step]
    steps = range(begun[-1].after if begun else 0, coming[0] if coming else ALL_STEPS.stop)
    values = {key: value for phase in begun for key, value in phase.set.items()}
    return varied(experiment, values) if values else experiment, steps
