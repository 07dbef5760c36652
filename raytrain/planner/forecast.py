"""The forecast that `raytrain plan` prints: memory, time, alternatives and warnings."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

from raytrain.config.defaults import check_default_rate
from raytrain.config.estimate import Estimate
from raytrain.config.loader import check
from raytrain.config.plan import Plan
from raytrain.config.schema.experiment import Experiment
from raytrain.core.quiet import environment, quiet_environment
from raytrain.core.secrets import redact
from raytrain.core.usercode import working_in
from raytrain.data.prepare import prepare_data
from raytrain.data.sources import kind_of
from raytrain.data.tokenizing import Means
from raytrain.planner.dry_run import StageRun
from raytrain.planner.estimates.cost_profile import Cost
from raytrain.planner.estimates.memory import optimizer_numbers
from raytrain.planner.estimates.saving import SaveTime, save_time
from raytrain.planner.estimates.schedules import timeline
from raytrain.planner.planning import Planner
from raytrain.planner.resources import Resources
from raytrain.planner.sequence_length import with_guessed_length, with_sequence_length
from raytrain.runs.identity import identity_of
from raytrain.runs.start import find_start, with_settings_of_start
from raytrain.storage.location import Location, user_cache_folder

_MICROBATCHES_DRAWN = 8
_LENGTH_NOTE = "Conversations are taken to have {:,} tokens. Set data.seq_len to plan for longer ones."


@dataclass(frozen=True)
class Forecast:
    plan: Plan
    estimate: Estimate
    per_node: int
    network_gbit: float
    alternatives: tuple[Estimate, ...]
    workers_needed: int | None
    """If it does not fit."""
    checkpoint_bytes: int
    loading_bytes: int
    """What a worker holds on its host while it loads its share of the model."""
    save: SaveTime
    has_read_data: bool
    epochs: float | None
    notes: tuple[str, ...]
    dry_run: list[StageRun] | None = None

    @property
    def tokens_per_step(self) -> int:
        return self.plan.experiment.train.global_batch_size * self.plan.data.tokens_per_sample

    @property
    def run_seconds(self) -> float:
        return self.estimate.step_seconds * (self.plan.steps - self.plan.first_step + 1)

    @property
    def saving_seconds(self) -> float:
        """What saves add to the run. Its end waits for all of the last one."""
        earlier = math.ceil(round(self.run_seconds / self.save.period_seconds, 6)) - 1
        return earlier * self.save.stall_seconds + self.save.seconds

    @property
    def host_memory(self) -> float:
        """What the fullest worker needs of its host's, be it beside a GPU or not."""
        return max(memory.host or memory.peak for memory in self.estimate.memory)

    @property
    def idle_share(self) -> float:
        return self.estimate.seconds["idle stages"] / self.estimate.step_seconds

    def schedule(self) -> tuple[int, list[str]]:
        """A few microbatches' passes on each worker of a pipeline."""
        workers = self.plan.degrees.pipeline
        microbatches = min(self.plan.microbatches, workers * -(-_MICROBATCHES_DRAWN // workers))
        return microbatches, timeline(self.plan.layout, microbatches)

    def document(self) -> dict[str, Any]:
        plan, estimate, workers = self.plan, self.estimate, self.plan.degrees.workers
        chosen = _sections(plan.choices())
        chosen["parallel"]["split"] = chosen["parallel"]["split"] or "auto"
        return {
            "parameters": plan.parameters,
            "trained_parameters": plan.trained_parameters,
            "steps": plan.steps,
            "tokens_per_step": self.tokens_per_step,
            "epochs": self.epochs,
            "workers": workers,
            "device": plan.workers.device_name,
            "parallel": chosen["parallel"],
            "performance": chosen["performance"],
            "nodes": [[first, min(first + self.per_node, workers) - 1] for first in range(0, workers, self.per_node)],
            "stages": [asdict(stage) for stage in plan.pipeline.stages] if plan.pipeline else [],
            **_figures(estimate),
            "device_memory_bytes": round(estimate.device_memory),
            "host_memory_bytes": round(self.host_memory),
            "loading_bytes": self.loading_bytes,
            "workers_needed": self.workers_needed,
            "memory_bytes": [{part: round(size) for part, size in asdict(one).items()} for one in estimate.memory],
            "traffic_bytes": {axis: round(traffic.bytes) for axis, traffic in estimate.traffic.items()},
            "checkpoint_bytes": self.checkpoint_bytes,
            "save_time_s": self.save.seconds,
            "save_stall_s": self.save.stall_seconds,
            "idle_share": self.idle_share,
            "run_time_s": self.run_seconds,
            "alternatives": [
                _sections(other.layout.settings()) | _figures(other) | {"loses_by": other.loses_by(estimate)}
                for other in self.alternatives
            ],
            "warnings": [redact(text) for text in (*self.notes, *plan.warnings)],
            "dry_run": self.dry_run and [asdict(run) for run in self.dry_run],
        }


def forecast(experiment: Experiment, resources: Resources, means: Means) -> tuple[Forecast, Planner]:
    check(experiment)
    check_default_rate(experiment := with_settings_of_start(experiment))
    with environment(quiet_environment()), working_in(experiment.working_dir):
        guessed = kind_of(guess := with_guessed_length(experiment)).stand_in()
        outline, notes, knows_length = experiment, [], True
        if not Location(outline.storage).local:  # a plan needs no credentials
            outline = outline.model_copy(update={"storage": str(user_cache_folder())})
        if guessed:
            tokens, note, knows_length = guessed
            notes = [note, *[_LENGTH_NOTE.format(tokens.seq_len)] * experiment.has_open_length]
            experiment, outline = guess, outline.model_copy(update={"data": tokens, "sample": None})
        else:
            outline = with_sequence_length(outline, means)
            experiment = outline.model_copy(update={"storage": experiment.storage})
        data = prepare_data(outline, means)
        start = find_start(experiment, identity_of(experiment, data.fingerprint), fresh=True)
        planner = Planner(outline, data, resources, start=start, needs_estimate=True)
        plan = replace(planner.plan(), experiment=experiment)
        assert plan.estimate and planner.estimator and planner.chooser
        alternatives = planner.chooser.alternatives()
        needed = None if plan.estimate.fits else planner.chooser.workers_needed[0]

    cost_profile = planner.estimator.cost_profile
    if plan.workers.gpu and (spare := int(resources.total("GPU")) - plan.degrees.workers):
        notes += [f"{spare:,} of the GPUs stay unused. scaling.num_workers=auto takes all that the layout allows."]
    in_blocks = Cost.total(part.on(1, False) for part in cost_profile.parts if part.is_block).trained
    state = optimizer_numbers(experiment, in_blocks, (plan.trained_parameters or 0) - in_blocks)
    size = round(4 * (sum(part.on(1, False).saved for part in cost_profile.parts) + state))
    return Forecast(
        plan,
        plan.estimate,
        planner.machine.per_node,
        planner.machine.network_gbit,
        alternatives,
        needed,
        checkpoint_bytes=size,
        loading_bytes=round(cost_profile.loaded),
        save=save_time(experiment, planner.machine, plan.degrees.workers, size, plan.estimate.step_seconds),
        has_read_data=not guessed,
        epochs=plan.steps * experiment.train.global_batch_size / data.train_samples
        if knows_length and not data.is_stream
        else None,
        notes=tuple(notes),
    ), planner


def _figures(estimate: Estimate) -> dict[str, Any]:
    return {
        "peak_memory_bytes": round(estimate.peak_memory),
        "fits": estimate.fits,
        "step_time_s": estimate.step_seconds,
    }


def _sections(settings: dict[str, Any]) -> dict[str, dict[str, Any]]:
    sections: dict[str, dict[str, Any]] = {}
    for key, value in settings.items():
        section, _, name = key.partition(".")
        sections.setdefault(section, {})[name] = value
    return sections
