"""The whole experiment."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, PrivateAttr, model_validator

from raytrain.config.schema.base import RelativeToFile, Section, Text, UserCode
from raytrain.config.schema.data import Data
from raytrain.config.schema.evaluation import Eval, Monitor
from raytrain.config.schema.kubernetes import Kubernetes
from raytrain.config.schema.learning import AdamW, Constant, LrScheduler, Optimizer, StartFrom, Train
from raytrain.config.schema.loss import CrossEntropy, Loss
from raytrain.config.schema.model import HuggingFace, Model, Task
from raytrain.config.schema.running import (
    CheckpointConfig,
    Logging,
    Parallel,
    Performance,
    Profile,
    Remote,
    Sample,
    Scaling,
    Tracking,
)
from raytrain.config.schema.sweep import Sweep
from raytrain.config.shipping import as_at_home
from raytrain.config.tree import KeyPath, Node, escaped
from raytrain.core.secrets import masked, redacted
from raytrain.storage.location import DEFAULT_STORAGE

LEARNING_KEYS = ("seed", "model", "data", "loss", "optimizer", "lr_scheduler", "train")
Name = Annotated[
    str,
    Field(
        pattern=r"^[^./\\\x00-\x1f][^/\\\x00-\x1f]{0,99}$",
        title="a folder name of up to 100 characters, with no slash or leading dot",
    ),
]
LONGEST_NAME_BYTES = 255


def suffixed_name(name: str, suffix: str) -> str:
    """Shortened as far as it must be to stay a name."""
    stem = name[: 100 - len(suffix)].encode()[: LONGEST_NAME_BYTES - len(suffix)]
    return stem.decode(errors="ignore") + suffix


@dataclass(frozen=True)
class ExperimentSource:
    """What an experiment was loaded from."""

    tree: Node | None = None
    environment: dict[str, str] = field(default_factory=dict, repr=False)
    """The variables that it interpolated. Their values may be secrets."""
    arguments: tuple[str, ...] = ()
    """The files and overrides, as they were given."""
    verbatim: dict[KeyPath, Node | None] = field(default_factory=dict)
    """The parts of a sweep that only a trial can resolve, as they were written. None where nothing was."""
    stored_defaults: Mapping[str, Any] = field(default_factory=dict)
    """What the run that it goes on with took for the keys that were left out."""


class Experiment(Section):
    """What is learned, and how it is run."""

    name: Name = "experiment"
    """Names the run's folder and the MLflow experiment. Default: the first file's stem."""

    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Decides the initial weights, the order of the data and dropout."""
    model: Model
    """The model."""
    data: Data
    """The training and validation samples."""
    loss: Loss = Field(default_factory=CrossEntropy)
    """What is minimised."""
    optimizer: Optimizer = Field(default_factory=AdamW)
    """How gradients change the weights."""
    lr_scheduler: LrScheduler = Field(default_factory=Constant)
    """How the learning rate changes over the run."""
    train: Train
    """The length of the run and the size of a step."""
    start_from: StartFrom | None = None
    """Another run's checkpoint to begin with. `--from` sets it."""

    parallel: Parallel = Field(default_factory=Parallel)
    """How the model and the batch are spread over the workers. Keys that are `auto` get the values with the fastest
    [estimate](planning.md) that fits, and `parallel: auto` makes them all so."""
    performance: Performance = Field(default_factory=Performance)
    """Precision, compilation, and ways to trade time for memory."""
    scaling: Scaling = Field(default_factory=Scaling)
    """The workers."""
    remote: Remote = Field(default_factory=Remote)
    """What a job takes along to a [cluster](clusters.md)."""
    kubernetes: Kubernetes | None = None
    """Where the pods of [`raytrain kuberay`](clusters.md#kuberay) go, and what to add to its manifest."""
    eval: Eval = Field(default_factory=Eval)
    """When the validation loss is measured."""
    checkpoint: CheckpointConfig = Field(default_factory=CheckpointConfig)
    """When the training state is saved."""
    logging: Logging = Field(default_factory=Logging)
    """When metrics are recorded."""
    profile: Profile | None = None
    """Run PyTorch's profiler over a few steps. `{}` takes the defaults."""
    sample: Sample | None = None
    """Print text written by the trained model. It needs data with a tokenizer."""
    callbacks: list[UserCode] = Field(default_factory=list)
    """Your own hooks into the training loop."""
    tracking: Tracking = Field(default_factory=Tracking)
    """Where the metrics are mirrored."""
    storage: Annotated[Text, RelativeToFile] = Field(default_factory=lambda: str(Path(DEFAULT_STORAGE).absolute()))
    """The folder or URI that holds the runs. Default: `runs` in the current folder."""
    working_dir: Annotated[Text, RelativeToFile] = Field(default_factory=lambda: str(Path.cwd()))
    """Where your own code runs, and finds its modules and the paths under `args`. Default: the first file's folder."""

    sweep: Sweep | None = None
    """Makes the file a [search](sweeps.md) over its own keys, with a run for each trial."""

    _source: ExperimentSource = PrivateAttr(default_factory=ExperimentSource)

    @model_validator(mode="before")
    @classmethod
    def _leave_activation_checkpointing_open(cls, value: Any) -> Any:
        if not isinstance(value, dict) or not isinstance(performance := value.get("performance", {}), dict):
            return value
        parallel = value.get("parallel")
        stated = [parallel.get(key) for key in ("shard", "tensor", "pipeline")] if isinstance(parallel, dict) else []
        if "auto" not in (parallel, *stated):
            return value
        return value | {"performance": {"activation_checkpointing": "auto"} | performance}

    @property
    def source(self) -> ExperimentSource:
        return self._source

    @property
    def task(self) -> Task | None:
        """The head that the loss or the data needs, if either says."""
        return self.loss.task or self.data.task

    @property
    def reads_logits(self) -> bool:
        """Whether the user's code is given the model's output."""
        return isinstance(self.loss, UserCode) or bool(self.eval.own_metrics)

    @property
    def needs_whole_logits(self) -> bool:
        return self.reads_logits or bool(self.eval.metrics) or self.task not in (None, "causal")

    @property
    def monitor(self) -> Monitor:
        return self.eval.monitor_under(self.loss.type)

    @property
    def generations(self) -> int:
        """At each evaluation."""
        if self.eval.generations != "auto":
            return self.eval.generations
        return 2 if self.task == "causal" and self.loss.data_types else 0

    def with_frozen_model(self) -> "Experiment":
        """With the loss's teacher or reference in place of the model, and nothing that is said of the model alone."""
        revision = getattr(self.loss, "revision", None)
        model = HuggingFace(pretrained=self.loss.frozen_model, revision=revision, task="causal", freeze=["*"])
        parallel = self.parallel.model_copy(update={"split": "auto", "tensor_plan": None, "sequence_dim": 1})
        performance = self.performance.model_copy(update={"float8": False})
        return self.model_copy(update={"model": model, "parallel": parallel, "performance": performance})

    @property
    def has_open_length(self) -> bool:
        """Whether the model is yet to give `data.seq_len`, since neither the file nor a stored run does."""
        is_stored = {"data.seq_len", "data[chat].seq_len"} & self._source.stored_defaults.keys()
        return self.data.leaves_length_open and not is_stored

    def public(self) -> dict[str, Any]:
        """The resolved experiment as it may be stored and shown: `${env:...}` unexpanded, credentials masked."""
        settings = masked(as_at_home(self.spelled()))
        if start := settings.get("start_from"):  # it is stored as the very run that was found, not as it was written
            settings["start_from"] = redacted(start)
        return settings

    def spelled(self) -> dict[str, Any]:
        """The resolved experiment as a file would have to say it."""
        return self._spelled(self.model_dump(), ())

    def template(self, path: KeyPath, value: Any) -> str | None:
        """How a key was written, if its value came from the environment."""
        node = self._source.tree.find(path) if self._source.tree else None
        return node.template if node and value in (node.value, node.text) else None

    def references(self) -> dict[str, str]:
        """The user's code that this experiment names, by key."""
        sections = {**dict(self), **{f"callbacks.{index}": item for index, item in enumerate(self.callbacks)}}
        sections |= {f"eval.metrics.{name}": metric for name, metric in self.eval.metrics.items()}
        sections |= {f"loss.rewards.{index}": one for index, one in enumerate(getattr(self.loss, "rewards", ()))}
        sections |= {f"sweep.{key}": section for key, section in self.sweep or ()}
        named = {f"{key}.type": section.type for key, section in sections.items() if isinstance(section, UserCode)}
        return named | {
            f"data.{key}": one for key in ("collate", "transform") if (one := getattr(self.data, key, None))
        }

    def _spelled(self, value: Any, path: KeyPath) -> Any:
        verbatim = self._source.verbatim
        if node := verbatim.get(path):
            return node.spelled().plain()
        if path == ("data", "seq_len") and self.has_open_length:
            return "auto"
        if isinstance(value, dict):
            kept = (key for key in value if verbatim.get((*path, key), True))
            return {key: self._spelled(value[key], (*path, key)) for key in kept}
        if isinstance(value, list):
            return [self._spelled(item, (*path, index)) for index, item in enumerate(value)]
        return self.template(path, value) or escaped(value)
