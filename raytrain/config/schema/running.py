"""The sections that say how an experiment is run. They may change when a run resumes."""

import os
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from raytrain.config.schema.base import (
    Auto,
    Count,
    Duration,
    NonNegative,
    RelativeToFile,
    Section,
    Text,
    Wait,
    seconds,
)

Degree = Annotated[int, Field(ge=1, le=2**20)]
WorkerRange = Annotated[list[Annotated[int, Field(ge=1, le=4096)]], Field(min_length=2, max_length=2)]
Variable = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$", title="a variable's name")]
Schedule = Literal["gpipe", "1f1b", "interleaved", "zero_bubble", "zbv"]
Precision = Literal["fp32", "bf16", "fp16"]
ActivationCheckpointing = Literal["none", "selective", "full"]
CompileLog = Literal["graphs", "guards", "breaks", "recompiles", "code"]
TensorStyle = Literal["column", "row", "embedding", "logits", "column_gather", "row_split", "input", "partial"]
LAYOUT_KEYS = (
    *("data", "shard", "expert", "context", "tensor", "sequence"),
    *("pipeline", "schedule", "chunks", "split", "micro_batch_size"),
)
"""What `parallel: auto` sets to `auto`."""


class Parallel(Section):
    data: Degree | Auto = "auto"
    """Copies of the model, each with a slice of the batch. `auto`: as many as the workers allow."""
    shard: bool | Degree | Auto = False
    """`true` spreads weights, gradients and optimizer state over the `data` x `context` workers (FSDP). A number does
    so within groups of that many, and replicates across the groups."""
    expert: Degree | Auto = 1
    """Of the `data` workers, how many share out a mixture's experts. Tokens travel to their experts' workers."""
    context: Degree | Auto = 1
    """Workers that each take a part of every sequence. `auto` considers more than one from 16,384 tokens on."""
    tensor: Degree | Auto = 1
    """Workers that each hold a part of every large layer."""
    tensor_plan: dict[Text, TensorStyle] | None = None
    """How `tensor` splits each module, by name; `*` stands for one part of a name. Default: the model's own plan."""
    sequence: bool | Auto = False
    """Between those layers, give each `tensor` worker a part of the sequence."""
    sequence_dim: Annotated[int, Field(ge=0, le=7)] = 1
    """The axis of your own model's activations that `sequence` splits, and `dynamic_shapes: sequence` marks."""
    pipeline: Degree | Auto = 1
    """Workers that each hold some of the model's layers."""
    schedule: Schedule | Auto = "1f1b"
    """The order in which a pipeline runs its microbatches."""
    chunks: Annotated[int, Field(ge=1, le=64)] | Auto = "auto"
    """Stages on each pipeline worker. `auto`: 1 for `gpipe` and `1f1b`, otherwise 2, or as many as `split` names."""
    split: Annotated[list[Text], Field(min_length=1)] | Auto = "auto"
    """The modules at which stages begin; the first stage's may be left out. `auto`: stages of about equal cost."""
    micro_batch_size: Degree | Auto = "auto"
    """Samples in one forward pass. `auto`: of those that fit, the fewest that are estimated to be as fast as any."""
    backend: Literal["nccl", "gloo", "ucc"] | Auto = "auto"
    """The library through which workers talk. `auto`: `nccl` on GPUs, `gloo` on CPUs."""
    timeout: Wait = "30m"
    """How long a worker may wait for the others, or take over a step, before all restart. A number is seconds."""

    @model_validator(mode="before")
    @classmethod
    def _expand_auto(cls, value: Any) -> Any:
        return dict.fromkeys(LAYOUT_KEYS, "auto") if value == "auto" else value

    @property
    def timeout_s(self) -> float:
        return seconds(self.timeout)


class Performance(Section):
    precision: Precision | Auto = "auto"
    """The type of the arithmetic. Trained weights stay in fp32, and `fp16` scales the loss. `auto`: bf16 where it
    is fast."""
    float8: bool = False
    """Multiply in float8 within the blocks, through torchao. It needs bf16, and a GPU from Ada or Hopper on.
    A CPU emulates it, slowly."""
    compile: bool | Auto = "auto"
    """Use `torch.compile`. `auto`: if there is a compiler and the run is long enough to repay it."""
    dynamic_shapes: Literal["auto", "sequence", "all", "none"] = "auto"
    """The sizes that compiled code leaves open. `auto`: those that have been seen to change, which costs a second
    compilation. `sequence`: the length, from the start. `none`: each shape is compiled by itself."""
    length_buckets: Degree | Annotated[list[Degree], Field(min_length=1)] | None = None
    """Pad each training batch to the next of these lengths, or to the next multiple of a number."""
    compile_logs: bool | list[CompileLog] = False
    """What the compiler writes to `logs/compile-rank-<r>.log` in the run's folder. `true`: all of it."""
    fused_loss: bool | Auto = "auto"
    """Compute the output layer and the cross-entropy together, without ever holding all logits. `auto`: where the
    model allows it, and a microbatch has millions of logits."""
    cuda_graphs: bool | Auto = "auto"
    """Record the forward and backward pass once, and replay them. `auto`: for batches of one shape, and a built-in
    model of up to some hundred million parameters on a single GPU."""
    activation_checkpointing: ActivationCheckpointing | Auto = "none"
    """Recompute activations in the backward pass: all of each block's, or all but its matrix products and attention.
    Default: `auto` if `parallel.shard`, `tensor` or `pipeline` is, and otherwise `none`."""
    offload: bool = False
    """Keep the optimizer's state in the host's memory, and run its update there."""
    tf32: bool = True
    """Let GPUs round the inputs of fp32 matrix products to TensorFloat-32."""


class Scaling(Section):
    num_workers: Degree | WorkerRange | Auto = "auto"
    """Worker processes. `[min, max]`: as many as there is room for, while nodes come and go. `auto`: one for each GPU,
    or without GPUs as few as `parallel` needs."""
    use_gpu: bool | Auto = "auto"
    """Give each worker a GPU. `auto`: if the cluster has any."""
    resources_per_worker: dict[str, NonNegative] = Field(default_factory=dict)
    """Ray resources that each worker reserves, such as `{CPU: 4}`. Default: an equal share of a local machine."""
    max_failures: Annotated[int, Field(ge=0)] = 3
    """How often the workers restart from the last checkpoint after a death, a GPU or network fault, or a timeout."""
    wait_for_room: Wait = "10m"
    """How long to wait for a cluster that is busy, has lost nodes or is starting more. A number is seconds."""
    network_gbit: Annotated[float, Field(ge=0.001, le=1e6)] | None = None
    """What a node can send to the others in a second, for the estimates. Default: what is usual for its devices."""

    @property
    def stated_count(self) -> int | None:
        return self.num_workers if isinstance(self.num_workers, int) else None

    @property
    def is_elastic(self) -> bool:
        return isinstance(self.num_workers, list)

    def with_workers(self, count: int) -> Self:
        return self.model_copy(update={"num_workers": count})


class Remote(Section):
    env: list[Variable] = Field(default_factory=list)
    """Variables of this machine that the job gets, besides those that `${env:...}` names."""
    pip: list[Text] = Field(default_factory=list)
    """Requirements that each node installs for the job."""
    requirements: Annotated[Text | None, RelativeToFile] = None
    """A file of more."""
    files: Annotated[list[Text], RelativeToFile] = Field(default_factory=list)
    """Files, folders or patterns to send, besides those that other keys name and the code that yours imports."""
    shared: Annotated[list[Text], RelativeToFile] = Field(default_factory=list)
    """Folders that every node mounts. Paths within them are used as they are, and nothing of them is sent."""

    def values(self) -> dict[str, str]:
        return {name: os.environ[name] for name in self.env if name in os.environ}


class CheckpointConfig(Section):
    every: Count | Duration = "10m"
    """Steps or time between checkpoints. There is always one after the last step."""
    keep: Count = 3
    """How many of the newest to keep. The one with the best `eval.monitor` is kept as well."""
    background: bool = True
    """Go on training while a copy in the host's memory is written. `false` needs no room for that copy."""


class Logging(Section):
    every: Count = 10
    """Steps between lines of metrics. The first and last step, evaluations and checkpoints have one too."""


class Profile(Section):
    skip: Annotated[int, Field(ge=0)] = 5
    """Steps that warm up and compile first, each time that the workers start."""
    steps: Annotated[int, Field(ge=1, le=100)] = 3
    """Steps to record."""
    ranks: Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)] | Literal["all"] = Field(default=[0])
    """The ranks that record."""
    top: Count = 15
    """How many operators the table lists."""
    shapes: bool = False
    """Put the shapes of each operator's inputs in the trace."""
    memory: bool = False
    """Put allocations in the trace."""
    stacks: bool = False
    """Put Python's calls in the trace, which slows the steps."""


class Sample(Section):
    prompt: Text = "\n"
    """The text to continue, or after `chat` data the question to answer."""
    tokens: Annotated[int, Field(ge=1, le=100_000)] = 300
    """How many tokens to write."""
    temperature: NonNegative = 0.8
    """Divides the logits. 0 takes the likeliest token."""


class Mlflow(Section):
    tracking_uri: Annotated[Text | None, RelativeToFile] = None
    """The server or database. Default: `MLFLOW_TRACKING_URI`, else `mlflow.db` in `storage`."""
    experiment_name: Text | None = None
    """The MLflow experiment. Default: `name`."""


class Wandb(Section):
    project: Text | None = None
    """The project. Default: `WANDB_PROJECT`, else `name`."""
    entity: Text | None = None
    """The user or team. Default: that of your login."""
    mode: Literal["online", "offline"] | None = None
    """`offline` writes files for `wandb sync`. Default: `WANDB_MODE`, else `online`."""


class Tracking(Section):
    mlflow: Mlflow | Literal[False] = Field(default_factory=Mlflow)
    """MLflow's settings, or `false` to go without it."""
    wandb: Wandb | bool = False
    """Settings for Weights & Biases, or `true` for their defaults."""
    tensorboard: bool = False
    """Write TensorBoard's event files in the run's folder."""
