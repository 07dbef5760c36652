"""The section that makes an experiment a search over its own keys."""

from typing import Annotated, Any, Literal

from pydantic import Field

from raytrain.config.schema.base import (
    USER_CODE,
    Auto,
    Count,
    Duration,
    Positive,
    Section,
    Text,
    UserCode,
    by_type,
    tagged,
)
from raytrain.config.schema.evaluation import mode_by_name

Kind = Literal[
    "grid",
    "choice",
    "uniform",
    "quniform",
    "loguniform",
    "qloguniform",
    "randint",
    "qrandint",
    "lograndint",
    "qlograndint",
]
LIMITS = ("num_samples", "time_budget", "max_concurrent_trials")
"""The keys that may change when a sweep resumes."""


class Searching(Section):
    type: str
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Decides what is drawn."""
    points_to_evaluate: list[dict[Text, Any]] = Field(default_factory=list)
    """Starting points: values for some or all parameters, which are tried first and count as samples."""


class RandomSearch(Searching):
    """Every combination of the grids, with the other parameters drawn at random."""

    type: Literal["random"] = "random"
    """Selects this search."""


class GridSearch(Searching):
    """Every combination of the grids. No parameter is drawn."""

    type: Literal["grid"] = "grid"
    """Selects this search."""


class OptunaSearch(Searching):
    """Optuna's tree-structured Parzen estimator, which draws near the best results so far."""

    type: Literal["optuna"] = "optuna"
    """Selects this search."""
    n_startup_trials: Count = 4
    """How many trials must have ended before results guide it."""


class TuneSearcher(UserCode):
    """Any [searcher class](sweeps.md#other-searchers-and-schedulers) of Ray Tune, or your own."""


Search = Annotated[
    Annotated[RandomSearch, tagged("random")]
    | Annotated[GridSearch, tagged("grid")]
    | Annotated[OptunaSearch, tagged("optuna")]
    | Annotated[TuneSearcher, tagged(USER_CODE)],
    by_type("random"),
]


class NoScheduler(Section):
    """Every trial runs to its end."""

    type: Literal["none"] = "none"
    """Selects this scheduler."""


class TrialStopping(Section):
    type: str
    grace_period: Count = 1
    """No trial is stopped before this optimizer step."""


class Asha(TrialStopping):
    """Asynchronous successive halving: at each rung, only a trial among the best so far goes on."""

    type: Literal["asha"] = "asha"
    """Selects this scheduler."""
    reduction_factor: Annotated[float, Field(ge=1.1, le=1000)] = 4
    """One in so many trials passes a rung. Rungs lie at `grace_period` times the powers of this."""


class MedianStopping(TrialStopping):
    """A trial stops if its best value is worse than the median of the other trials' means up to that step."""

    type: Literal["median"] = "median"
    """Selects this scheduler."""
    min_samples_required: Count = 3
    """How many other trials must have come that far."""


class Pbt(Section):
    """[Population-based training](sweeps.md#population-based-training): weak trials go on from strong ones."""

    type: Literal["pbt"] = "pbt"
    """Selects this scheduler."""
    perturbation_interval: Count = 100
    """Optimizer steps between the comparisons."""
    quantile_fraction: Annotated[float, Field(gt=0, le=0.5)] = 0.25
    """The share of the trials that is weak, and likewise strong."""
    resample_probability: Annotated[float, Field(ge=0, le=1)] = 0.25
    """The chance that a value is drawn anew. Otherwise a number is scaled, and an option gives way to a neighbour."""
    perturbation_factors: list[Positive] = Field(default=[1.2, 0.8], min_length=2, max_length=2)
    """A number is scaled by one of these, within its range."""


class TuneScheduler(UserCode):
    """Any [scheduler class](sweeps.md#other-searchers-and-schedulers) of Ray Tune, or your own."""


Scheduler = Annotated[
    Annotated[NoScheduler, tagged("none")]
    | Annotated[Asha, tagged("asha")]
    | Annotated[MedianStopping, tagged("median")]
    | Annotated[Pbt, tagged("pbt")]
    | Annotated[TuneScheduler, tagged(USER_CODE)],
    by_type("none"),
]


class Sweep(Section):
    parameters: dict[Text, dict[Kind, list[Any]]]
    """Dotted keys or whole sections, each with its [space](sweeps.md#the-space), such as `{grid: [1, 2]}`."""
    metric: Text = "val/loss"
    """What trials are ranked by: its last recorded value. Default: `eval.monitor`."""
    mode: Literal["min", "max"] | Auto = "auto"
    """Which way is better. `auto`: `min` for a loss, a time or memory, `max` for a rate or accuracy."""
    num_samples: Count = 1
    """Trials for each combination of the grids."""
    time_budget: Duration | Annotated[float, Field(gt=0, le=1e9)] | None = None
    """How long the sweep may run, over all its submits. A number is seconds. Default: no limit."""
    max_concurrent_trials: Count | None = None
    """How many trials may run at once. Default: as many as there is room for."""
    search: Search = Field(default_factory=RandomSearch)
    """How each trial's values are chosen."""
    scheduler: Scheduler = Field(default_factory=NoScheduler)
    """Which trials are stopped early, or go on from others."""

    @property
    def direction(self) -> Literal["min", "max"] | None:
        """None if `mode` is left to a metric whose name does not tell."""
        return mode_by_name(self.metric) if self.mode == "auto" else self.mode

    @property
    def times_its_trials(self) -> bool:
        """Whether trials would spoil one another's result by running at once."""
        return self.metric.startswith("perf/") and not self.metric.endswith("_bytes")

    @property
    def stops_early(self) -> bool:
        return not isinstance(self.scheduler, NoScheduler)
