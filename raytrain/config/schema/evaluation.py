"""The `eval` section."""

from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from raytrain.config.schema.base import USER_CODE, Auto, Count, Section, Text, UserCode, by_type, tagged

Mode = Literal["min", "max"]
_HIGHER_IS_BETTER = (
    "_per_s",
    "mfu",
    "accuracy",
    "accuracies",
    "reward",
    "margins",
    "f1",
    "precision",
    "recall",
    "auroc",
)
_LOWER_IS_BETTER = ("loss", "perplexity", "_time_s", "_memory_bytes", "rmse")


def mode_by_name(metric: str) -> Mode | None:
    return "max" if metric.endswith(_HIGHER_IS_BETTER) else "min" if metric.endswith(_LOWER_IS_BETTER) else None


class Monitor(NamedTuple):
    metric: str
    mode: Mode | None
    """None in an experiment that is refused for it."""

    def cost(self, value: float) -> float:
        """Lower is better."""
        return -value if self.mode == "max" else value


class OverClasses(Section):
    type: str
    average: Literal["macro", "micro", "weighted", "binary"] = "macro"
    """How the classes count: equally, pooled, by their samples, or of two the second alone."""


class F1(OverClasses):
    """The harmonic mean of precision and recall."""

    type: Literal["f1"] = "f1"
    """Selects this metric."""


class Precision(OverClasses):
    """The share of a class's predictions that are right."""

    type: Literal["precision"] = "precision"
    """Selects this metric."""


class Recall(OverClasses):
    """The share of a class's samples that are found."""

    type: Literal["recall"] = "recall"
    """Selects this metric."""


class Auroc(Section):
    """The area under the ROC curve of each class against the rest, averaged."""

    type: Literal["auroc"] = "auroc"
    """Selects this metric."""


class Accuracy(Section):
    """The share of right predictions. With several labels to a sample, each label is one."""

    type: Literal["accuracy"] = "accuracy"
    """Selects this metric."""


class Rmse(Section):
    """The root of the mean squared error."""

    type: Literal["rmse"] = "rmse"
    """Selects this metric."""


MetricConfig = Annotated[
    Annotated[Accuracy, tagged("accuracy")]
    | Annotated[F1, tagged("f1")]
    | Annotated[Precision, tagged("precision")]
    | Annotated[Recall, tagged("recall")]
    | Annotated[Auroc, tagged("auroc")]
    | Annotated[Rmse, tagged("rmse")]
    | Annotated[UserCode, tagged(USER_CODE)],
    by_type("accuracy"),
]


class Eval(Section):
    every: Count | Literal["epoch"] | None = None
    """Steps between evaluations, or `epoch` for one as each ends. There is always one after the last step."""
    max_samples: Count | None = None
    """Use only the first so many validation samples. Default: all."""
    at_start: bool | Auto = "auto"
    """Also evaluate before the first step, as step 0. `auto`: if the weights have been trained before."""
    metrics: dict[Text, MetricConfig] = Field(default_factory=dict)
    """More [metrics](tasks.md#metrics), by name. Your own is a class of torchmetrics, or a function that takes
    `(output, target)` and gives unreduced values, as a loss does."""
    monitor: Text | None = None
    """The metric that decides early stopping, the best checkpoint and a sweep's ranking. Default: `val/loss`, and
    for `grpo` `val/reward`."""
    mode: Mode | Auto = "auto"
    """Which way `monitor` is better. `auto`: by its type or its name."""
    generations: Annotated[int, Field(ge=0, le=1024)] | Auto = "auto"
    """How many validation prompts the model answers at each evaluation, for you to read. `auto`: 2 where it learns
    to write from `preference` or `prompts` data, and otherwise none."""
    max_new_tokens: Annotated[int, Field(ge=1, le=100_000)] = 64
    """The length of those answers, at most."""

    @property
    def own_metrics(self) -> dict[str, UserCode]:
        return {name: metric for name, metric in self.metrics.items() if isinstance(metric, UserCode)}

    def monitor_under(self, loss_type: str) -> Monitor:
        metric = self.monitor or ("val/reward" if loss_type == "grpo" else "val/loss")
        stated = self.metrics.get(metric.removeprefix("val/"))
        name = metric if stated is None or isinstance(stated, UserCode) else stated.type
        return Monitor(metric, mode_by_name(name) if self.mode == "auto" else self.mode)
