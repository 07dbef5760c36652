"""The sections that say how a model learns from its data. With those two and the seed they identify a run."""

from typing import Annotated, Any, Literal

from pydantic import Field

from raytrain.config.schema.base import (
    USER_CODE,
    Count,
    Fraction,
    NonNegative,
    Positive,
    RelativeToFile,
    Section,
    Size,
    Text,
    UserCode,
    by_type,
    tagged,
)


class Group(Section):
    match: Text | Annotated[list[Text], Field(min_length=1)]
    """Modules or weights, by name; `*` stands for any text."""
    lr: NonNegative | None = None
    """Their peak rate. The schedule's other rates scale with it. Default: the optimizer's."""
    weight_decay: NonNegative | None = None
    """Their decay, whatever their shape. Default: as for the other weights."""

    @property
    def patterns(self) -> list[str]:
        return [self.match] if isinstance(self.match, str) else self.match


DEFAULT_RATES = {"training from scratch": 1e-3, "LoRA": 2e-4, "a full fine-tune": 2e-5}


class Descent(Section):
    type: str
    lr: NonNegative = max(DEFAULT_RATES.values())
    """The learning rate, at the schedule's peak. The default is
    [lower for a fine-tune](fine-tuning.md#the-learning-rate)."""
    weight_decay: NonNegative = 0.0
    """Decay of matrices and embeddings. Biases and normalisation weights have none."""
    groups: list[Group] = Field(default_factory=list)
    """Other settings for some weights. A weight belongs to the first group that matches it."""


class Moments(Descent):
    betas: list[Fraction] = Field(default=[0.9, 0.999], min_length=2, max_length=2)
    """Decay rates of the two moving averages."""
    eps: Positive = 1e-8
    """Added to the update's denominator."""


class AdamW(Moments):
    """Adam with decoupled weight decay."""

    type: Literal["adamw"] = "adamw"
    """Selects this optimizer."""


class Adam(Moments):
    """Adam, with weight decay added to the gradient."""

    type: Literal["adam"] = "adam"
    """Selects this optimizer."""


class Muon(Moments):
    """Orthogonalized momentum for the hidden layers' matrices, and AdamW for all other weights."""

    type: Literal["muon"] = "muon"
    """Selects this optimizer."""
    momentum: Fraction = 0.95
    """Decay rate of the matrices' velocity. `betas` and `eps` are for the other weights."""


class Sgd(Descent):
    """Stochastic gradient descent."""

    type: Literal["sgd"] = "sgd"
    """Selects this optimizer."""
    momentum: Fraction = 0.0
    """Decay rate of the velocity."""


Optimizer = Annotated[
    Annotated[AdamW, tagged("adamw")]
    | Annotated[Adam, tagged("adam")]
    | Annotated[Muon, tagged("muon")]
    | Annotated[Sgd, tagged("sgd")]
    | Annotated[UserCode, tagged(USER_CODE)],
    by_type("adamw"),
]

Steps = Annotated[int, Field(ge=0)] | Fraction


class WarmUp(Section):
    type: str
    warmup: Steps = 0
    """Steps over which the rate rises to its peak, or a fraction of the run."""
    start_lr: NonNegative | None = None
    """The rate of step 1. Default: the peak divided by the warm-up steps."""


class Decay(WarmUp):
    min_lr: NonNegative = 0.0
    """The rate that the decay has reached when the run ends."""


class Constant(WarmUp):
    """Stay at the peak."""

    type: Literal["constant"] = "constant"
    """Selects this schedule."""


class Linear(Decay):
    """Fall along a straight line."""

    type: Literal["linear"] = "linear"
    """Selects this schedule."""


class Cosine(Decay):
    """Fall along half a cosine."""

    type: Literal["cosine"] = "cosine"
    """Selects this schedule."""


class Wsd(Decay):
    """Warm up, stay at the peak, and fall along a straight line at the end."""

    type: Literal["wsd"] = "wsd"
    """Selects this schedule."""
    decay: Steps = 0.1
    """Steps of the final decay, or a fraction of the run."""


LrScheduler = Annotated[
    Annotated[Constant, tagged("constant")]
    | Annotated[Linear, tagged("linear")]
    | Annotated[Cosine, tagged("cosine")]
    | Annotated[Wsd, tagged("wsd")]
    | Annotated[UserCode, tagged(USER_CODE)],
    by_type("constant"),
]


def in_steps(steps_or_fraction: float, total: int) -> int:
    return steps_or_fraction if isinstance(steps_or_fraction, int) else round(steps_or_fraction * total)


class EarlyStoppingConfig(Section):
    patience: Count = 3
    """The run finishes after so many evaluations in a row without a new best `eval.monitor`."""
    min_delta: NonNegative = 0.0
    """By how much a value must beat the best to count as new."""


class Phase(Section):
    after: Count
    """The last step before it."""
    set: Annotated[dict[Text, Any], Field(min_length=1)]
    """Dotted keys with their new values, which hold until a later phase changes them."""


class Train(Section):
    max_steps: Count | None = None
    """Length of the run in optimizer steps. Give this, `epochs` or `max_tokens`."""
    epochs: Annotated[float, Field(gt=0, le=1e9)] | None = None
    """Length of the run in passes over the training data."""
    max_tokens: Count | None = None
    """Length of the run in input tokens."""
    global_batch_size: Size = 8
    """Samples in one optimizer step, over all workers."""
    max_grad_norm: Positive | None = None
    """Scale the gradient down to this global norm. Default: no clipping."""
    overfit_samples: Count | None = None
    """Train on only the first so many samples, again and again."""
    exact_dropout: bool = True
    """Let dropout masks, and the model's other random numbers, follow the sample, so that all layouts have the same.
    With false they come from torch's generator, and attention with dropout can use a GPU's fused kernel."""
    batch_statistics: Literal["global", "microbatch"] = "global"
    """What batch norm, and a model or loss that mixes samples, sees. `microbatch` allows any layout, and makes the
    result depend on it."""
    on_non_finite: Literal["stop", "skip"] = "stop"
    """What a NaN or infinite loss or gradient does: end the run, or leave the weights as they are for that step.
    It may change when a run resumes."""
    on_spike: Literal["ignore", "rollback"] = "ignore"
    """What a [loss spike](recovery.md#loss-spikes) does. This and the next two may change when a run resumes."""
    spike_threshold: Positive = 10.0
    """How far a spike lies above the recent losses, in units of their median change from one step to the next."""
    spike_lookback: Annotated[int, Field(ge=0, le=100_000)] = 2
    """How many batches before a spike's own are skipped with it."""
    phases: Annotated[list[Phase], Field(max_length=10_000)] = Field(default_factory=list)
    """Settings that [change in mid-run](sweeps.md#population-based-training), as a population's winner has had them."""
    ema: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The decay of an exponential moving average of the weights, which is evaluated and exported in their place."""
    early_stopping: EarlyStoppingConfig | None = None
    """Finish when `eval.monitor` no longer improves. Each new best is saved. `{}` takes the defaults."""

    @property
    def steps_undone_by_a_spike(self) -> int:
        """Beyond its own. A checkpoint that far back must be kept."""
        return self.spike_lookback if self.on_spike == "rollback" else 0


class StartFrom(Section):
    run: Annotated[Text, RelativeToFile]
    """A run's name, `name/number`, or the path of a run or of one of its checkpoints."""
    step: Count | None = None
    """Which of its checkpoints. Default: the latest."""
    weights_only: bool = False
    """Take the weights alone, without the optimizer's state, the step and the data position."""
