"""The `model` section."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from raytrain.config.presets import GptPreset, LlamaPreset, preset_in
from raytrain.config.schema.base import (
    PRETRAINED,
    USER_CODE,
    Auto,
    Fraction,
    Positive,
    RelativeToFile,
    Section,
    Size,
    Text,
    UserCode,
    by_type,
    tagged,
)

Patterns = Annotated[list[Text], Field(min_length=1)]
Task = Literal[
    "causal", "seq2seq", "sequence_classification", "token_classification", "image_classification", "embedding"
]
CLASS_ENDINGS: dict[Task, str] = {
    "causal": "ForCausalLM",
    "seq2seq": "ForSeq2SeqLM",
    "sequence_classification": "ForSequenceClassification",
    "token_classification": "ForTokenClassification",
    "image_classification": "ForImageClassification",
    "embedding": "",
}


class Lora(Section):
    rank: Annotated[int, Field(ge=1, le=4096)] = 8
    """The inner width of each adapter."""
    alpha: Positive | None = None
    """An adapter's output is multiplied by this over `rank`. Default: twice the rank."""
    dropout: Fraction = 0.0
    """Probability of dropping an adapter's input."""
    targets: Patterns | None = None
    """The linear layers to adapt, by the end of their names. Default: all within the model's blocks."""
    experts: bool = True
    """Adapt a mixture's experts too, unless `targets` leaves them out. Each expert gets adapters of its own."""
    modules_to_save: list[Text] = Field(default_factory=list)
    """Modules that are trained in full beside the adapters, by the end of their names."""
    pretrained: Annotated[Text | None, RelativeToFile] = None
    """The id or folder of a peft adapter to go on from. It gives `rank`, `alpha` and `targets`."""
    revision: Text | None = None
    """The branch, tag or commit of that adapter. A run records the commit, or a folder's digest."""


class ModelSection(Section):
    type: str
    lora: Lora | None = None
    """Train low-rank adapters, and freeze all else but a classifier's head. `{}` takes the defaults."""
    freeze: list[Text] = Field(default_factory=list)
    """Modules or weights that are not trained, by name; `*` stands for any text."""


class Transformer(ModelSection):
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

    @model_validator(mode="before")
    @classmethod
    def _fill_in_preset(cls, value: Any) -> Any:
        sizes = preset_in(value)
        return sizes | value if sizes.get("type") == cls.model_fields["type"].default else value


class Gpt(Transformer):
    """The GPT-2 architecture: learned positions, LayerNorm and GELU."""

    type: Literal["gpt"] = "gpt"
    """Selects this model."""
    preset: GptPreset | None = None
    """A published model's sizes, vocabulary and length, with new weights. Keys beside it win."""
    bias: bool = True
    """Give linear and normalisation layers a bias."""
    tie_embeddings: bool = True
    """Use the token embedding as the output layer too."""


class RopeScaling(Section):
    factor: Positive = 8.0
    """Divides the low frequencies."""
    low_freq_factor: Positive = 1.0
    """Frequencies that turn less often than this within the original length are low."""
    high_freq_factor: Positive = 4.0
    """Those that turn more often than this are kept. The ones between are blended."""
    original_max_position_embeddings: Size = 8192
    """The length before it was extended."""


class Llama(Transformer):
    """The Llama architecture: rotary positions, RMSNorm, SwiGLU and grouped-query attention."""

    type: Literal["llama"] = "llama"
    """Selects this model."""
    preset: LlamaPreset | None = None
    """A published model's sizes, vocabulary and length, with new weights. It implies this `type`."""
    kv_heads: Size | None = None
    """Key and value heads, each shared by a group of query heads. Default: `heads`."""
    rope_theta: Positive = 10000.0
    """Base of the rotary frequencies."""
    rope_scaling: RopeScaling | None = None
    """Stretch the rotary frequencies for long sequences, as Llama 3.1 does."""
    pad_token_id: Annotated[int, Field(ge=0)] | None = None
    """A token whose embedding is not trained where it is an input, as in `transformers`."""
    bias: bool = False
    """Give linear layers a bias."""
    tie_embeddings: bool = False
    """Use the token embedding as the output layer too."""


BuiltIn = Gpt | Llama


class FromHub(ModelSection):
    revision: Text | None = None
    """The branch, tag or commit of `pretrained`. A run records the commit, or a folder's digest."""
    quantize: Literal["nf4"] | None = None
    """Hold the blocks' frozen matrices in four bits (QLoRA), through bitsandbytes. It needs `lora` and `pretrained`."""


class Pretrained(FromHub):
    """A built-in model with the sizes and weights of a GPT-2 or Llama-family model from Hugging Face."""

    type: Literal["gpt", "llama"] | Auto = "auto"
    """Which it must be. `auto`: either."""
    pretrained: Annotated[Text, RelativeToFile]
    """Its id or folder."""
    dropout: Fraction = 0.0
    """Probability of dropping an activation."""


class HuggingFace(FromHub):
    """An untouched `transformers` model."""

    type: Literal["hf"] = "hf"
    """Selects this model."""
    pretrained: Annotated[Text | None, RelativeToFile] = None
    """The id or folder of a model to start from."""
    config: Annotated[dict[str, Any] | Text | None, RelativeToFile] = None
    """Changes to its configuration. Without `pretrained` the weights are random, and this is the whole configuration:
    a mapping with `model_type`, or the id or folder of a model to take it from."""
    task: Task | Auto = "auto"
    """Which head it has. `auto`: what the data or the loss needs, else the pretrained model's, else `causal`."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model and its tokenizer."""

    def task_for(self, architectures: Sequence[str] | None, *, is_encoder_decoder: bool) -> Task:
        """Given what the model's configuration says."""
        if self.task != "auto":
            return self.task
        stated = next(iter(architectures or ()), "")
        own = (task for task, ending in CLASS_ENDINGS.items() if ending and stated.endswith(ending))
        return next(own, "seq2seq" if is_encoder_decoder else "causal")


class UserModel(UserCode, ModelSection):
    """Your own code."""


Model = Annotated[
    Annotated[Gpt, tagged("gpt")]
    | Annotated[Llama, tagged("llama")]
    | Annotated[Pretrained, tagged(PRETRAINED)]
    | Annotated[HuggingFace, tagged("hf")]
    | Annotated[UserModel, tagged(USER_CODE)],
    by_type("gpt"),
]
