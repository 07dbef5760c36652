"""The `data` section."""

from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator

from raytrain.config.schema.base import (
    USER_CODE,
    Auto,
    Count,
    Fraction,
    Positive,
    Reference,
    RelativeToFile,
    Section,
    Size,
    Text,
    UserCode,
    by_type,
    tagged,
)
from raytrain.config.schema.model import Task

Paths = Annotated[Text | Annotated[list[Text], Field(min_length=1)] | None, RelativeToFile]
Format = Literal["text", "jsonl", "json", "csv", "tsv", "parquet", "arrow"]
Column = Literal[
    "text",
    "prompt",
    "completion",
    "messages",
    "chosen",
    "rejected",
    "anchor",
    "positive",
    "negative",
    "label",
    "text_pair",
    "image",
]
BUILT_IN_TOKENIZERS = ("byte", "char", "bpe")
NAMED_TEMPLATES = ("chatml", "llama3", "gemma", "phi3", "alpaca")

if TYPE_CHECKING:
    SizeOrAuto = Size  # `auto` is taken out before validation
else:
    SizeOrAuto = Size | Auto


class Loading(Section):
    """What all kinds of data have. The rest of raytrain asks these properties, and never which kind it is given."""

    is_user_code: ClassVar[bool] = False
    has_conversations: ClassVar[bool] = False
    ends_at_last_label: ClassVar[bool] = False
    """Whether what follows a row's last label is padding."""
    task: ClassVar[Task | None] = None
    """The head that the model must have."""
    needs_loss: ClassVar[str] = ""
    """The losses that can learn from it, in words, if it has no labels for the usual one."""
    is_labelled: ClassVar[bool] = False
    """Whether each sample has classes or a number, from which the model's head follows."""

    type: str
    shuffle: bool = True
    """Take each epoch's samples in a new order, which follows from the seed."""
    workers: Annotated[int, Field(ge=0, le=256)] | Auto = "auto"
    """Loader processes for each worker. `auto`: 2 for your own dataset on GPUs, otherwise none."""
    collate: Annotated[Reference | None, RelativeToFile] = None
    """A function that makes one batch from a list of samples. Default: stack them."""

    @property
    def parts(self) -> "list[MixPart]":
        """The sources whose files raytrain reads."""
        return []

    @property
    def sequence_length(self) -> int | None:
        """The most tokens in a sample, for data that is token ids for a language model."""
        return None

    @property
    def packed_length(self) -> int:
        """The same if a sample holds several examples, which must not see each other. Otherwise 0."""
        return 0

    @property
    def is_padded(self) -> bool:
        """Whether each sample is a single example, padded at its end with tokens that have no label."""
        return False

    @property
    def adds_tokens(self) -> bool:
        """Whether its tokenizer has tokens that a pretrained model may not know."""
        return False

    @property
    def leaves_length_open(self) -> bool:
        """Whether the model is to give the sequence length."""
        return False

    @property
    def is_random(self) -> bool:
        """Whether loading a sample may draw from the global generators, and take long."""
        return self.is_user_code

    @property
    def least_vocab_size(self) -> int:
        """As far as it is known without reading anything."""
        return 1


class Sequences(Loading):
    """Token ids, for a language model, which takes its sizes from them."""

    vocab_size: Size | None = None
    """Number of different tokens."""
    seq_len: Size = 128
    """Tokens in a sample, at most."""

    @property
    def sequence_length(self) -> int:
        return self.seq_len

    @property
    def least_vocab_size(self) -> int:
        return self.vocab_size or 1


class DataOrigin(Section):
    path: Paths = None
    """Files, folders, glob patterns or storage URIs."""
    val_path: Paths = None
    """Those to validate on. Default: a part of `path`, by `val_fraction`."""
    dataset: Annotated[Text | None, RelativeToFile] = None
    """In place of `path`: the id or folder of a Hugging Face dataset."""
    subset: Text | None = None
    """The dataset's configuration, if it has several."""
    split: Text = "train"
    """The dataset's split to train on."""
    val_split: Text | None = None
    """The dataset's split to validate on."""
    format: Format | Auto = "auto"
    """How rows are stored. `auto`: by each file's ending, and otherwise plain text."""
    encoding: Text | Auto = "auto"
    """Such as `cp1252`. `auto`: UTF-8, UTF-16 or UTF-32."""
    columns: dict[Column, Text] = Field(default_factory=dict)
    """What your rows call the columns that this type of data has. Default: their usual names."""


class MixPart(DataOrigin):
    weight: Positive = 1.0
    """Its share of the samples, relative to the other parts'."""


class Sources(Loading, DataOrigin):
    """Files that raytrain reads."""

    column_sets: ClassVar[tuple[set[str], ...]] = ({"text"},)
    """The keys of `columns` that go together."""

    mix: Annotated[list[MixPart], Field(min_length=1, max_length=256)] | None = None
    """In place of `path`: several sources, each drawn from by its weight."""
    val_fraction: Fraction = 0.1
    """The share that is held out of a source that names no validation data."""
    on_bad_row: Literal["stop", "skip"] = "stop"
    """What a row that cannot be read does, or a binary file among texts. `prepare` lists the skipped ones."""

    def key_of(self, part: int, name: str) -> str:
        return f"data.mix.{part}.{name}" if self.mix else f"data.{name}"

    @property
    def parts(self) -> list[MixPart]:
        return self.mix or [MixPart(**{key: getattr(self, key) for key in DataOrigin.model_fields})]


class Files(Sequences, Sources):
    tokenizer: Annotated[Text, RelativeToFile] = "auto"
    """`byte`, `char`, `bpe` to train one, or a Hugging Face id or folder. `auto`: a pretrained model's, else `byte`."""
    special_tokens: list[Text] = Field(default_factory=list)
    """Tokens to add to the tokenizer. A pretrained model gets rows for them, which are trained, also under LoRA."""
    vocab_size: Size | None = None
    """Of a `bpe` to train (default 8,192), or of ready tokens (default: the tokenizer's, else up to the largest id)."""
    prepare_on: Literal["driver", "cluster"] | Auto = "auto"
    """Where text is tokenized: `cluster` is through Ray Data. `auto`: there, from 256 MB of files on."""

    @property
    def adds_tokens(self) -> bool:
        return bool(self.special_tokens)


class Continuous(Files):
    """Documents that are joined into one stream of tokens, whose end is held out."""

    val_tolerance: Annotated[float, Field(ge=1)] = 1.2
    """The factor by which the share that is held out may differ from `val_fraction`, to keep documents whole."""


class TextData(Continuous):
    """Documents, joined into one stream of tokens and cut into sequences."""

    type: Literal["text"] = "text"
    """Selects this data."""
    stream: bool = False
    """[Tokenize as training goes](data.md#streaming), in place of preparing the whole corpus first."""

    @property
    def least_vocab_size(self) -> int:
        return self.vocab_size or (256 if self.tokenizer in ("byte", "auto") else 1)


class Examples(Files):
    """Each row is an example by itself."""

    seq_len: SizeOrAuto = 1024
    """Tokens in an example, at most. Longer ones are cut. Default: `auto`, as many as the model can read, or 1,024
    if it states no limit. With `packing`, no more than the longest conversation needs."""

    @property
    def leaves_length_open(self) -> bool:
        return "seq_len" not in self.model_fields_set

    @model_validator(mode="before")
    @classmethod
    def _auto_is_left_out(cls, value: Any) -> Any:
        if isinstance(value, dict) and value.get("seq_len") == "auto":
            return {key: item for key, item in value.items() if key != "seq_len"}
        return value


class Templated(Examples):
    chat_template: Annotated[Text | None, RelativeToFile] = None
    """`chatml`, `llama3`, `gemma`, `phi3` or `alpaca`; or a Jinja template, or its file. Default: the tokenizer's,
    else a plain one."""


class ChatData(Templated):
    """Conversations, or prompts with their completions. By default only the answers are trained on."""

    has_conversations = ends_at_last_label = True
    column_sets = ({"messages"}, {"prompt", "completion"})

    type: Literal["chat"] = "chat"
    """Selects this data."""
    packing: bool = False
    """Fill each sample with several conversations, which do not see each other. Otherwise a batch is padded."""
    train_on_prompts: bool = False
    """Train on every token up to the last answer's end, and not on the answers alone."""

    @property
    def packed_length(self) -> int:
        return self.seq_len if self.packing else 0

    @property
    def is_padded(self) -> bool:
        return not self.packing and self.collate is None


class PreferenceData(Templated):
    """A prompt with a `chosen` and a `rejected` answer, or with one `completion` and its `label`."""

    ends_at_last_label = True
    needs_loss = "dpo, ipo, simpo, orpo, kto or reward"
    column_sets = ({"prompt", "chosen", "rejected"}, {"prompt", "completion", "label"})

    type: Literal["preference"] = "preference"
    """Selects this data."""


class PromptData(Templated):
    """Prompts for the model to answer. A row's other columns go to the reward functions."""

    ends_at_last_label = True
    needs_loss = "grpo"
    column_sets = ({"prompt"},)

    type: Literal["prompts"] = "prompts"
    """Selects this data."""


class PairData(Examples):
    """An `anchor` and a `positive` that belong together, and any `negative` texts that do not."""

    task = "embedding"
    needs_loss = "contrastive, or your own"
    column_sets = ({"anchor", "positive", "negative"},)

    type: Literal["pairs"] = "pairs"
    """Selects this data."""


class Labelled(Sources):
    is_labelled = True

    problem_type: Literal["single_label", "multi_label", "regression"] | Auto = "auto"
    """`auto`: `multi_label` if labels are lists, `regression` if they are numbers and some have a decimal point."""
    label_separator: Text | None = None
    """What stands between several labels in one cell, such as `;`."""


class ClassificationData(Examples, Labelled):
    """A `text`, and perhaps a `text_pair`, with a `label`: a class, several, or a number."""

    task = "sequence_classification"
    column_sets = ({"text", "text_pair", "label"},)

    type: Literal["classification"] = "classification"
    """Selects this data."""


class ImageData(Labelled):
    """A folder for each class, or a table with an `image` and its `label`."""

    task = "image_classification"
    column_sets = ({"image", "label"},)

    type: Literal["images"] = "images"
    """Selects this data."""
    image_size: Annotated[int, Field(ge=1, le=16384)] | None = None
    """The side in pixels, for a model that brings no preprocessing. Default: its configuration's, or 224."""
    augment: list[Literal["random_resized_crop", "horizontal_flip", "vertical_flip", "color_jitter"]] = Field(
        default_factory=list
    )
    """Random changes of each training image, in order, before the model's own preprocessing."""
    transform: Annotated[Reference | None, RelativeToFile] = None
    """Your own, after those: a function from a Pillow image to another."""

    @property
    def is_random(self) -> bool:
        return True


class TokenData(Continuous):
    """Ready token ids, in NumPy's `.npy` files or nanoGPT's `.bin` files."""

    type: Literal["tokens"] = "tokens"
    """Selects this data."""
    dtype: Literal["uint16", "uint32", "int32", "int64"] = "uint16"
    """The type of the numbers in a `.bin` file."""


class SyntheticData(Sequences):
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

    is_user_code = True

    stream: bool | Auto = "auto"
    """Whether the dataset is [iterated over](own-code.md#streams), or looked up by index. `auto`: as it allows."""


Data = Annotated[
    Annotated[TextData, tagged("text")]
    | Annotated[ChatData, tagged("chat")]
    | Annotated[PreferenceData, tagged("preference")]
    | Annotated[PromptData, tagged("prompts")]
    | Annotated[PairData, tagged("pairs")]
    | Annotated[ClassificationData, tagged("classification")]
    | Annotated[ImageData, tagged("images")]
    | Annotated[TokenData, tagged("tokens")]
    | Annotated[SyntheticData, tagged("synthetic")]
    | Annotated[UserData, tagged(USER_CODE)],
    by_type("text"),
]
