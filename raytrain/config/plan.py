"""An experiment with every `auto` resolved: all that a worker needs to know."""

from dataclasses import dataclass
from typing import Any

from raytrain.config.layout import Degrees
from raytrain.config.schema.experiment import Experiment
from raytrain.config.schema.running import Precision, Schedule


@dataclass(frozen=True)
class DataSummary:
    train_samples: int
    val_samples: int
    tokens_per_sample: int
    """Zero for data that is not tokens."""
    vocab_size: int | None
    fingerprint: str
    """Changes when the content does."""
    cache: str | None = None
    """The folder of the prepared tokens."""


@dataclass(frozen=True)
class Stage:
    modules: tuple[str, ...]
    parameters: int


@dataclass(frozen=True)
class Workers:
    gpu: bool
    threads: int
    resources: dict[str, float]
    """What each reserves from Ray."""
    device_name: str


@dataclass(frozen=True)
class Plan:
    experiment: Experiment
    data: DataSummary
    steps: int
    parameters: int | None
    """Unknown for a user's model that cannot be built without allocating it."""
    workers: Workers
    degrees: Degrees
    schedule: Schedule
    stages: tuple[Stage, ...]
    """Empty without a pipeline."""
    micro_batch_size: int
    precision: Precision
    compile: bool
    compile_reason: str
    loader_processes: int

    @property
    def microbatches(self) -> int:
        return self.experiment.train.global_batch_size // self.degrees.data // self.micro_batch_size

    def choices(self) -> dict[str, Any]:
        """What the keys that may be `auto` came to."""
        return {
            "parallel.data": self.degrees.data,
            "parallel.pipeline": self.degrees.pipeline,
            "parallel.schedule": self.schedule,
            "parallel.micro_batch_size": self.micro_batch_size,
            "performance.precision": self.precision,
            "performance.compile": self.compile,
            "scaling.num_workers": self.degrees.workers,
            "scaling.use_gpu": self.workers.gpu,
            "data.workers": self.loader_processes,
        }
