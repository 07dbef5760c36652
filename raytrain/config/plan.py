"""An experiment with every `auto` resolved: all that a worker needs to know."""

from dataclasses import dataclass, field
from typing import Any

from raytrain.config.estimate import Estimate
from raytrain.config.layout import Degrees, Layout
from raytrain.config.schema.experiment import Experiment
from raytrain.config.schema.running import Precision, Schedule, TensorStyle

ALL_STEPS = range(2 * 10**15)


@dataclass(frozen=True)
class StreamedFiles:
    sizes: tuple[int, ...]
    fingerprint: str
    kept: dict[tuple[int, int], int]
    """How many tokens of a chunk are trained on, by its span and its place in that, if not all: the others validate."""


@dataclass(frozen=True)
class PreparedPart:
    """One source, as the paths or URIs of its entries in the token cache."""

    train: str
    val: str | None
    weight: float
    stream: StreamedFiles | None = None
    """If this is set, the entries hold only what validation needs."""


@dataclass(frozen=True)
class DataSummary:
    train_samples: int
    val_samples: int
    tokens_per_sample: int
    """Zero for data that is not tokens."""
    vocab_size: int | None
    fingerprint: str
    """Changes when the content does."""
    longest_sample: int = 0
    """In tokens."""
    parts: tuple[PreparedPart, ...] = ()
    tokenizer: str | None = None
    """Its folder in the cache."""
    for_encoder_decoder: bool = False
    warnings: tuple[str, ...] = ()
    val_fingerprint: str = ""
    """Changes when the content does that the validation samples are taken from."""
    watched: tuple[tuple[str, str], ...] = ()
    """The files that a user's dataset reads, each with its digest."""
    tokenizer_entry: str | None = None
    """The tokenizer's entry in the cache, which unlike its folder every worker can reach."""
    is_stream: bool = False
    """Whether the training samples are read in order, so that their number is not known."""
    is_chat: bool = False
    """Whether a chat template wrote the samples."""
    head: dict[str, Any] = field(default_factory=dict)
    """What the data decides of the model's configuration: the labels, and the token that pads."""
    class_weights: tuple[float, ...] = ()
    processor_configs: dict[str, Any] = field(default_factory=dict)
    """How images are prepared, by the name of the file that says so."""


@dataclass(frozen=True)
class Stage:
    begins: str
    """The module before whose first call the previous stage ends."""
    modules: tuple[str, ...]
    """What it calls, in order."""
    tensors: tuple[str, ...]
    """The weights and buffers that it holds besides those of its modules."""
    parameters: int
    rank: int
    """Its worker's place along the pipeline axis."""


@dataclass(frozen=True)
class Pipeline:
    schedule: Schedule
    stages: tuple[Stage, ...]
    opaque: tuple[str, ...] | None
    """For a traced model, the modules that the trace calls whole. None for a chain, which needs no tracing."""

    @property
    def starts(self) -> list[str]:
        return [stage.begins for stage in self.stages[1:]]


@dataclass(frozen=True)
class TensorSplit:
    styles: dict[str, TensorStyle]
    """By the modules' full names."""
    sequence_blocks: tuple[str, ...]
    """The modules within which the sequence is split too."""


@dataclass(frozen=True)
class OutputLayer:
    """The model's logits are this layer's result times `scale`, or with a `cap`, the tanh of that times the cap."""

    name: str
    scale: float = 1.0
    cap: float | None = None


@dataclass(frozen=True)
class FrozenLayout:
    """How a teacher or a reference model is cut. It lies on the same mesh as the trained one."""

    parameters: int
    tensor: TensorSplit | None
    pipeline: Pipeline | None
    head: OutputLayer | None


@dataclass(frozen=True)
class Workers:
    gpu: bool
    threads: int
    resources: dict[str, float]
    """What each reserves from Ray."""
    device_name: str
    backend: str
    memory_is_tight: bool
    """Whether to spend time rather than memory, where there is a choice."""


@dataclass(frozen=True)
class Flops:
    """Of a forward and backward pass, without activation checkpointing. A sample that is not tokens counts as one."""

    per_token: float
    per_pair: float
    """Attention's, for each two tokens of a sample."""

    def of(self, samples: int, tokens: int) -> float:
        length = tokens / samples or 1
        return samples * length * (self.per_token + length * self.per_pair)


@dataclass(frozen=True)
class Start:
    """The checkpoint of another run that this one begins with."""

    run: str
    """`name/number` within the same storage, or else its path."""
    step: int
    samples: int
    """The data position that it had reached."""
    digest: str
    """Of its content."""
    weights_only: bool
    asked_as: str
    """How the user named it. A name stands for its latest run, and a run for its latest checkpoint, and both change."""


@dataclass(frozen=True)
class Plan:
    experiment: Experiment
    data: DataSummary
    steps: int
    parameters: int | None
    """Unknown for a user's model that cannot be built without allocating it."""
    trained_parameters: int | None
    workers: Workers
    layout: Layout
    pipeline: Pipeline | None
    tensor: TensorSplit | None
    precision: Precision
    compile: bool
    compile_reason: str
    fused_head: OutputLayer | None
    """The output layer, if it is computed together with the loss."""
    cuda_graphs: bool
    flops: Flops | None
    """Unknown where `parameters` is."""
    estimate: Estimate | None
    """Likewise."""
    loader_processes: int
    warnings: tuple[str, ...]
    """Settings that do less on this layout than their names suggest, and memory that will not suffice."""
    circumstances: dict[str, Any]
    """What the `auto` values were chosen for. While these stay the same, a resumed run keeps its choices."""
    description: dict[str, Any]
    """What builds the same model again with neither the data nor the pretrained model at hand."""
    start: Start | None = None
    dropout: bool = True
    frozen: FrozenLayout | None = None
    phase: range = ALL_STEPS
    """The settings hold for the steps that follow those in this range. The workers save and end when it is used up."""
    scheduler_metric: str | None = None
    """The metric by which a sweep's scheduler may stop this run. A step that records it waits for its decision."""

    @property
    def degrees(self) -> Degrees:
        return self.layout.degrees

    @property
    def micro_batch_size(self) -> int:
        return self.layout.micro_batch_size

    @property
    def first_step(self) -> int:
        return self.start.step + 1 if self.start and not self.start.weights_only else 1

    @property
    def evaluates_at_start(self) -> bool:
        wanted = self.experiment.eval.at_start
        was_trained = bool(
            getattr(self.experiment.model, "pretrained", None) or (self.start and self.start.weights_only)
        )
        return self.data.val_samples > 0 and (was_trained if wanted == "auto" else wanted)

    @property
    def microbatches(self) -> int:
        return self.layout.microbatches(self.experiment.train.global_batch_size)

    def is_fused_head(self, name: str) -> bool:
        return self.fused_head is not None and name == self.fused_head.name

    def choices(self) -> dict[str, Any]:
        """What the keys that may be `auto` came to."""
        return self.layout.settings() | {
            "parallel.split": self.pipeline.starts if self.pipeline else [],
            "parallel.backend": self.workers.backend,
            "performance.precision": self.precision,
            "performance.compile": self.compile,
            "performance.fused_loss": self.fused_head is not None,
            "performance.cuda_graphs": self.cuda_graphs,
            "scaling.num_workers": self.degrees.workers,
            "scaling.use_gpu": self.workers.gpu,
            "data.workers": self.loader_processes,
        }
