"""Validation rules for what the data, the loss, the model's head and the metrics need of one another."""

from raytrain.config.rules.base import Conflict, Conflicts, Rules
from raytrain.config.schema.base import Section, UserCode
from raytrain.config.schema.data import Loading
from raytrain.config.schema.evaluation import Eval
from raytrain.config.schema.learning import Train
from raytrain.config.schema.loss import AgainstReference, Contrastive, CrossEntropy, Kto, LossSection
from raytrain.config.schema.model import HuggingFace
from raytrain.config.schema.running import Parallel, Performance
from raytrain.core.text import listed

rules = Rules()


@rules.add
def loss_can_learn_from_the_data(data: Loading, loss: LossSection) -> Conflicts:
    keys, is_own_embedding_loss = ("loss.type", "data.type"), isinstance(loss, UserCode) and data.task == "embedding"
    if data.needs_loss and data.type not in loss.data_types and not is_own_embedding_loss:
        yield Conflict(keys, f"`{data.type}` data needs another loss. Set this to {data.needs_loss}.")
    elif loss.data_types and data.type not in loss.data_types:
        yield Conflict(keys, f"`{loss.type}` learns from `{loss.data_types[0]}` data. Set data.type to that.")
    elif loss.task and data.task not in (None, loss.task):
        yield Conflict(keys, f"`{loss.type}` is for language models, and this is `{data.type}` data. Remove it.")
    if isinstance(loss, CrossEntropy) and loss.class_weights and not data.is_labelled:
        yield Conflict(("loss.class_weights",), "it is for `classification` and `images` data. Remove it.")
    if data.collate and (data.needs_loss or data.is_labelled):
        yield Conflict(("data.collate",), f"`{data.type}` data makes its own batches. Remove this.")


@rules.add
def model_has_the_head(model: Section, data: Loading, loss: LossSection) -> Conflicts:
    task, asker = (loss.task, f"`{loss.type}`") if loss.task else (data.task, f"`{data.type}` data")
    if isinstance(model, HuggingFace):
        if task and model.task not in ("auto", task):
            yield Conflict(("model.task",), f"{asker} needs the task `{task}`. Remove this key.")
        if not task and model.task == "embedding" and not isinstance(loss, UserCode):
            yield Conflict(("model.task",), "embeddings are learned from `pairs` data, with the `contrastive` loss.")
    elif task not in (None, "causal") and not isinstance(model, UserCode):
        yield Conflict(("model.type", "model"), f"{asker} needs a head that built-in models lack. Set this to hf.")


@rules.add
def reference_is_used(loss: LossSection) -> Conflicts:
    if isinstance(loss, AgainstReference) and loss.reference and not loss.beta:
        yield Conflict(("loss.reference", "loss.beta"), "with loss.beta at 0 it has no effect. Raise that.")
    if isinstance(loss, AgainstReference) and loss.revision and not loss.reference:
        yield Conflict(("loss.revision",), "this belongs to loss.reference. Set that, or remove this.")


@rules.add
def samples_have_others_to_compare(loss: LossSection, train: Train) -> Conflicts:
    if isinstance(loss, Kto | Contrastive) and train.global_batch_size < 2:
        yield Conflict(("train.global_batch_size",), f"`{loss.type}` compares a sample with the others. Raise this.")


@rules.add
def post_training_keeps_sequences_whole(
    data: Loading, loss: LossSection, parallel: Parallel, performance: Performance
) -> Conflicts:
    if loss.is_supervised and not data.task:
        return
    what = f"`{data.type}` data" if loss.is_supervised else f"`{loss.type}`"
    if parallel.context not in (1, "auto"):
        yield Conflict(("parallel.context",), f"{what} needs each sequence on one worker. Use parallel.sequence.")
    if performance.length_buckets and not loss.is_supervised:
        yield Conflict(("performance.length_buckets",), f"{what} shapes its own batches. Remove this.")


@rules.add
def metrics_have_predictions(data: Loading, loss: LossSection, eval: Eval) -> Conflicts:
    for name, metric in eval.metrics.items():
        if not loss.is_supervised or data.needs_loss:
            yield Conflict((f"eval.metrics.{name}",), f"`{loss.type}` has metrics of its own alone. Remove this.")
        elif data.sequence_length and not data.task and not isinstance(metric, UserCode):
            yield Conflict((f"eval.metrics.{name}",), "it is for classifiers. Tokens have val/accuracy. Remove it.")
    if eval.generations not in (0, "auto") and (not data.parts or (loss.task or data.task) not in (None, "causal")):
        yield Conflict(("eval.generations",), "it needs a language model, and data with a tokenizer. Remove it.")


@rules.add
def monitor_is_recorded(data: Loading, loss: LossSection, eval: Eval) -> Conflicts:
    metric, mode = eval.monitor_under(loss.type)
    if not metric.startswith("val/") or not (is_recorded(metric, data, loss, eval) or isinstance(loss, UserCode)):
        known = [f"val/{name}" for name in _recorded(data, loss, eval)]
        yield Conflict(
            ("eval.monitor",), f"no evaluation records `{metric}`. Use {listed(known)}, or add it to eval.metrics."
        )
    elif not mode:
        yield Conflict(("eval.mode", "eval.monitor"), f"say which way {metric} is better: `min` or `max`.")


def is_recorded(metric: str, data: Loading, loss: LossSection, eval: Eval) -> bool:
    """A metric of the user's may have several values, as may the rewards."""
    split, _, name = metric.partition("/")
    names = {"train": ["loss", *loss.logs], "val": _recorded(data, loss, eval)}.get(split, [])
    groups = [*(eval.own_metrics if split == "val" else ()), *["rewards"] * ("reward" in names)]
    return name in names or name.partition("/")[0] in groups


def _recorded(data: Loading, loss: LossSection, eval: Eval) -> list[str]:
    usual = ["accuracy", *(["f1", "rmse"] if data.is_labelled else ["perplexity"])] if loss.is_supervised else []
    return list(dict.fromkeys(["loss", *loss.logs, *usual, *eval.metrics]))
