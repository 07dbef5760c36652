"""The `loss` section. The defaults of post-training are TRL's."""

import re
from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, Field

from raytrain.config.schema.base import (
    USER_CODE,
    Count,
    NonNegative,
    Positive,
    RelativeToFile,
    Section,
    Text,
    UserCode,
    Wait,
    by_type,
    tagged,
)
from raytrain.config.schema.model import Task

Pretrained = Annotated[Text | None, RelativeToFile]
_REWARDS = ("rewards/chosen", "rewards/rejected", "rewards/margins", "rewards/accuracies")


class LossSection(Section):
    """What all losses have. The rest of raytrain asks these properties."""

    data_types: ClassVar[tuple[str, ...]] = ()
    """Those that it is for, unless it takes any data whose samples have labels."""
    task: ClassVar[Task | None] = None
    """The head that the model must have."""
    is_supervised: ClassVar[bool] = False
    """Whether one pass of the model, and the labels, give it."""
    allows_dropout: ClassVar[bool] = True
    default_rates: ClassVar[Mapping[str, float]] = {}
    """By the kind of run, where the usual learning rate does not suit."""
    logs: ClassVar[tuple[str, ...]] = ()
    """What it records beside the loss, under `train/` and `val/`."""

    type: str

    @property
    def frozen_key(self) -> str | None:
        """The key that names a second, frozen model, if one does."""
        return None

    @property
    def frozen_model(self) -> str | None:
        return getattr(self, self.frozen_key) if self.frozen_key else None

    @property
    def keeps_initial_weights(self) -> bool:
        return False


class CrossEntropy(LossSection):
    """Cross-entropy between logits and class labels. A `type: hf` classifier gets the loss of its `problem_type`."""

    is_supervised = True

    type: Literal["cross_entropy"] = "cross_entropy"
    """Selects this loss."""
    class_weights: Literal["balanced"] | dict[Text, Positive] | None = None
    """For `classification` and `images`: each label's weight by its name, 1 for any left out. `balanced`: the
    inverse of its share of the training samples."""


class UserLoss(UserCode, LossSection):
    """Your own code."""

    is_supervised = True


class Alignment(LossSection):
    """It compares log-probabilities, which dropout would make noisy."""

    data_types = ("preference",)
    task: ClassVar[Task | None] = "causal"
    allows_dropout = False
    default_rates: ClassVar[Mapping[str, float]] = {"a full fine-tune": 1e-6, "LoRA": 1e-5}
    logs: ClassVar[tuple[str, ...]] = _REWARDS


class AgainstReference(Alignment):
    beta: NonNegative
    reference: Pretrained = None
    """The id or folder of the model to stay close to. Default: the weights that the run begins with."""
    revision: Text | None = None
    """The branch, tag or commit of `reference`. A run records the commit, or a folder's digest."""

    @property
    def frozen_key(self) -> str | None:
        return "reference" if self.reference else None

    @property
    def keeps_initial_weights(self) -> bool:
        return self.beta > 0 and not self.reference


class Dpo(AgainstReference):
    """Direct preference optimization."""

    type: Literal["dpo"] = "dpo"
    """Selects this loss."""
    beta: Positive = 0.1
    """How closely the model stays to the reference."""


class Ipo(AgainstReference):
    """Identity preference optimization: the squared distance of the margin per token from 1 / (2 `beta`)."""

    type: Literal["ipo"] = "ipo"
    """Selects this loss."""
    beta: Positive = 0.1
    """How closely the model stays to the reference."""


class Kto(AgainstReference):
    """Kahneman-Tversky optimization, on single answers that are labelled good or bad. A pair gives one of each."""

    logs = (*_REWARDS[:2], "kl")

    type: Literal["kto"] = "kto"
    """Selects this loss."""
    beta: Positive = 0.1
    """How closely the model stays to the reference."""
    desirable_weight: Positive = 1.0
    """The weight of a good answer."""
    undesirable_weight: Positive = 1.0
    """The weight of a bad one."""


class Simpo(Alignment):
    """Simple preference optimization: mean log-probabilities per token, and no reference."""

    type: Literal["simpo"] = "simpo"
    """Selects this loss."""
    beta: Positive = 0.1
    """Scales the log-probabilities."""
    gamma: NonNegative = 0.5
    """The margin that the chosen answer is to win by."""


class Orpo(Alignment):
    """Odds ratio preference optimization: the likelihood of the chosen text plus the odds, and no reference."""

    logs = (*_REWARDS, "nll_loss", "odds_ratio_loss")

    type: Literal["orpo"] = "orpo"
    """Selects this loss."""
    beta: Positive = 0.1
    """The weight of the odds ratio."""


class Reward(Alignment):
    """A reward model: one score for each text, by the Bradley-Terry loss."""

    task = "sequence_classification"
    default_rates: ClassVar[Mapping[str, float]] = {"a full fine-tune": 1e-4, "LoRA": 1e-3}

    type: Literal["reward"] = "reward"
    """Selects this loss."""


class Distill(LossSection):
    """Knowledge distillation: the KL divergence from a teacher's distribution, on each target token."""

    task = "causal"

    type: Literal["distill"] = "distill"
    """Selects this loss."""
    teacher: Annotated[Text, RelativeToFile]
    """The id or folder of a model with the same vocabulary."""
    revision: Text | None = None
    """The branch, tag or commit of `teacher`. A run records the commit, or a folder's digest."""
    temperature: Positive = 1.0
    """Divides both models' logits."""

    @property
    def frozen_key(self) -> str:
        return "teacher"


class Contrastive(LossSection):
    """InfoNCE: each anchor must find its positive among all positives and negatives of the global batch."""

    data_types = ("pairs",)
    task = "embedding"
    logs = ("accuracy",)

    type: Literal["contrastive"] = "contrastive"
    """Selects this loss."""
    temperature: Positive = 0.05
    """Divides the cosine similarities."""


def _compiles(pattern: str) -> str:
    try:
        re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"this is no regular expression ({error})") from None
    return pattern


Pattern = Annotated[Text, AfterValidator(_compiles)]


class Weighted(Section):
    type: str
    weight: float = 1.0
    """Its factor in the sum of the rewards."""


class ExactMatch(Weighted):
    """1 if the completion is the row's answer, but for spaces around it, and otherwise 0."""

    type: Literal["exact_match"] = "exact_match"
    """Selects this reward."""
    column: Text = "answer"
    """Where the row has its answer."""
    pattern: Pattern | None = None
    """A regular expression whose last match, or its first group, is compared in place of the whole completion."""


class FormatReward(Weighted):
    """1 if the whole completion has a form, and otherwise 0."""

    type: Literal["format"] = "format"
    """Selects this reward."""
    pattern: Pattern = r"<think>.*?</think>.*"
    """A regular expression, in which `.` matches a line end too."""


class UserReward(UserCode, Weighted):
    """Your own [reward function](post-training.md#grpo)."""


RewardFunction = Annotated[
    Annotated[ExactMatch, tagged("exact_match")]
    | Annotated[FormatReward, tagged("format")]
    | Annotated[UserReward, tagged(USER_CODE)],
    by_type("exact_match"),
]


class Grpo(AgainstReference):
    """Group relative policy optimization: the model answers each prompt several times, and learns from the best."""

    data_types = ("prompts",)
    logs = ("reward", "reward_std", "completions/mean_length", "completions/clipped_ratio", "kl", "entropy")

    type: Literal["grpo"] = "grpo"
    """Selects this loss."""
    rewards: Annotated[list[RewardFunction], Field(min_length=1, max_length=64)]
    """What scores a completion. The scores are added up."""
    num_generations: Annotated[int, Field(ge=2, le=4096)] = 8
    """Completions of each prompt."""
    max_new_tokens: Annotated[Count, Field(le=1 << 20)] = 256
    """Tokens in a completion, at most. With its prompt it must also fit into `data.seq_len`."""
    temperature: Positive = 1.0
    """Divides the logits."""
    beta: NonNegative = 0.0
    """The weight of the KL divergence from the reference. With 0 there is no reference."""
    reward_timeout: Wait = "5m"
    """How long a reward function may take over one prompt's completions. It may change when a run resumes."""


Loss = Annotated[
    Annotated[CrossEntropy, tagged("cross_entropy")]
    | Annotated[Dpo, tagged("dpo")]
    | Annotated[Ipo, tagged("ipo")]
    | Annotated[Simpo, tagged("simpo")]
    | Annotated[Orpo, tagged("orpo")]
    | Annotated[Kto, tagged("kto")]
    | Annotated[Reward, tagged("reward")]
    | Annotated[Distill, tagged("distill")]
    | Annotated[Contrastive, tagged("contrastive")]
    | Annotated[Grpo, tagged("grpo")]
    | Annotated[UserLoss, tagged(USER_CODE)],
    by_type("cross_entropy"),
]
