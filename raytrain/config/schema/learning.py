"""The sections that say what is learned. Together with the seed they identify a run."""

from typing import Annotated, Any, Literal

from pydantic import Field

from raytrain.config.schema.base import (
    USER_CODE,
    Auto,
    Count,
    Fraction,
    NonNegative,
    Positive,
    Reference,
    RelativeToFile,
    Section,
    Text,
    UserCode,
    by_type,
    tagged,
)

Size = Annotated[int, Field(ge=1, le=2**24)]


class Transformer(Section):
    type: str
    layers: Annotated[int, Field(ge=1, le=4096)] = 4
    """Number of transformer blocks."""
    heads: Size = 4
    """Attention heads in each block."""
    hidden: Size = 128
    """Width of the residual stream."""
    ffn_hidden: Size | None = None
    """Inner width of the feed-forward layers. Default: 4 x `hidden` for `gpt`, about 8/3 x `hidden` for `llama`."""
    vocab_size: Size | None = None
    """Rows of the embedding. Default: the data's vocabulary."""
    max_seq_len: Size | None = None
    """The longest sequence that the model can read. Default: `data.seq_len`."""
    dropout: Fraction = 0.0
    """Probability of dropping an activation."""
    norm_eps: Positive = 1e-5
    """Added to the variance in normalisation layers."""
    init_std: Positive = 0.02
    """Standard deviation of the initial weights."""


class Gpt(Transformer):
    """The GPT-2 architecture: learned positions, LayerNorm and GELU."""

    type: Literal["gpt"] = "gpt"
    """Selects this model."""
    bias: bool = True
    """Give linear and normalisation layers a bias."""
    tie_embeddings: bool = True
    """Use the token embedding as the output layer too."""


class Llama(Transformer):
    """The Llama architecture: rotary positions, RMSNorm, SwiGLU and grouped-query attention."""

    type: Literal["llama"] = "llama"
    """Selects this model."""
    kv_heads: Size | None = None
    """Key and value heads, each shared by a group of query heads. Default: `heads`."""
    rope_theta: Positive = 10000.0
    """Base of the rotary frequencies."""
    bias: bool = False
    """Give linear layers a bias."""
    tie_embeddings: bool = False
    """Use the token embedding as the output layer too."""


class HuggingFace(Section):
    """An untouched causal or encoder-decoder language model from `transformers`."""

    type: Literal["hf"] = "hf"
    """Selects this model."""
    pretrained: Annotated[Text | None, RelativeToFile] = None
    """The id or folder of a model to start from."""
    config: Annotated[dict[str, Any] | Text | None, RelativeToFile] = None
    """Changes to its configuration. Without `pretrained` the weights are random, and this is the whole configuration:
    a mapping with `model_type`, or the id or folder of a model to take it from."""


Model = Annotated[
    Annotated[Gpt, tagged("gpt")]
    | Annotated[Llama, tagged("llama")]
    | Annotated[HuggingFace, tagged("hf")]
    | Annotated[UserCode, tagged(USER_CODE)],
    by_type("gpt"),
]


class Loading(Section):
    type: str
    shuffle: bool = True
    """Take each epoch's samples in a new order, which follows from the seed."""
    workers: Annotated[int, Field(ge=0, le=256)] | Auto = "auto"
    """Loader processes for each worker. `auto`: 2 for your own dataset on GPUs, otherwise none."""
    collate: Annotated[Reference | None, RelativeToFile] = None
    """A function that makes one batch from a list of samples. Default: stack them."""


class TextData(Loading):
    """Text files, joined into one stream of tokens and cut into sequences."""

    type: Literal["text"] = "text"
    """Selects this data."""
    path: Annotated[Text | Annotated[list[Text], Field(min_length=1)], RelativeToFile]
    """Files, folders or glob patterns."""
    tokenizer: Literal["char", "byte"] = "byte"
    """`char`: one token for each character that occurs. `byte`: one for each UTF-8 byte."""
    seq_len: Size = 128
    """Tokens in a sample."""
    val_fraction: Fraction = 0.1
    """The share of the text, taken from its end, that is held out for validation."""


class SyntheticData(Loading):
    """Random tokens, for benchmarks and smoke tests."""

    type: Literal["synthetic"] = "synthetic"
    """Selects this data."""
    vocab_size: Size = 256
    """Number of different tokens."""
    seq_len: Size = 128
    """Tokens in a sample."""
    min_seq_len: Size | None = None
    """If set, each step draws its sequence length between this and `seq_len`."""
    attention_mask: bool = False
    """Pad each sample by a random amount, and give the model an `attention_mask`."""
    samples: Count = 1_000_000
    """Training samples in an epoch."""
    val_samples: Annotated[int, Field(ge=0)] = 0
    """Validation samples."""


class UserData(UserCode, Loading):
    """Your own code."""


Data = Annotated[
    Annotated[TextData, tagged("text")]
    | Annotated[SyntheticData, tagged("synthetic")]
    | Annotated[UserData, tagged(USER_CODE)],
    by_type("text"),
]


class CrossEntropy(Section):
    """Cross-entropy between logits and class labels."""

    type: Literal["cross_entropy"] = "cross_entropy"
    """Selects this loss."""


Loss = Annotated[
    Annotated[CrossEntropy, tagged("cross_entropy")] | Annotated[UserCode, tagged(USER_CODE)], by_type("cross_entropy")
]


class Descent(Section):
    type: str
    lr: NonNegative = 1e-3
    """The learning rate, at the schedule's peak."""
    weight_decay: NonNegative = 0.0
    """Decay of matrices and embeddings. Biases and normalisation weights have none."""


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


class Sgd(Descent):
    """Stochastic gradient descent."""

    type: Literal["sgd"] = "sgd"
    """Selects this optimizer."""
    momentum: Fraction = 0.0
    """Decay rate of the velocity."""


Optimizer = Annotated[
    Annotated[AdamW, tagged("adamw")]
    | Annotated[Adam, tagged("adam")]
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
    on_non_finite: Literal["stop", "skip"] = "stop"
    """What a NaN or infinite loss or gradient does: end the run, or leave the weights as they are for that step.
    It may change when a run resumes."""


class StartFrom(Section):
    run: Annotated[Text, RelativeToFile]
    """A run's name, `name/number`, or the path of a run or of one of its checkpoints."""
    step: Count | None = None
    """Which of its checkpoints. Default: the latest."""
    weights_only: bool = False
    """Take the weights alone, without the optimizer's state, the step and the data position."""
