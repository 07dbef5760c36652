"""Validation rules for the model, the optimizer and the training length."""

from raytrain.config.layout import divisors
from raytrain.config.rules.base import Conflict, Conflicts, Rules, near
from raytrain.config.schema.base import Section
from raytrain.config.schema.data import Loading
from raytrain.config.schema.evaluation import Eval
from raytrain.config.schema.learning import DEFAULT_RATES, Decay, Descent, Train, WarmUp, Wsd, in_steps
from raytrain.config.schema.model import FromHub, HuggingFace, Llama, Transformer
from raytrain.config.schema.running import Sample
from raytrain.core.text import listed

rules = Rules()
_DECIDE_THE_STATE = ("", "type", "teacher", "reference", "revision", "class_weights")
_ALSO_MAY_CHANGE = (
    "train.global_batch_size",
    "train.max_grad_norm",
    "train.ema",
    "model.dropout",
    "model.lora.dropout",
)


@rules.add
def run_has_one_length(train: Train) -> Conflicts:
    keys = ("train.max_steps", "train.epochs", "train.max_tokens")
    given = [key for key in keys if getattr(train, key.removeprefix("train.")) is not None]
    if not given:
        yield Conflict(keys, "the run has no length. Set `max_steps`, `epochs` or `max_tokens` under `train`.")
    if len(given) > 1:
        yield Conflict((*given,), f"{listed(given, 'and')} each give a length. Keep one, and set the rest to null.")


@rules.add
def heads_divide_the_width(model: Section) -> Conflicts:
    if not isinstance(model, Transformer):
        return
    if model.hidden % model.heads:
        yield Conflict(
            ("model.heads", "model.hidden"),
            f"{model.heads} heads do not divide model.hidden ({model.hidden}). "
            f"Use {near(model.heads, divisors(model.hidden))} heads.",
        )
    elif isinstance(model, Llama) and model.hidden // model.heads % 2:
        yield Conflict(
            ("model.heads", "model.hidden"),
            f"rotary positions need an even head width, and hidden / heads is {model.hidden // model.heads}. "
            f"Make model.hidden a multiple of {2 * model.heads}.",
        )
    if isinstance(model, Llama) and model.kv_heads and model.heads % model.kv_heads:
        yield Conflict(
            ("model.kv_heads", "model.heads"),
            f"{model.kv_heads} does not divide the {model.heads} heads. "
            f"Use {near(model.kv_heads, divisors(model.heads))}.",
        )


@rules.add
def model_can_read_the_data(model: Section, data: Loading) -> Conflicts:
    if not isinstance(model, Transformer) or data.task:
        return
    if not (length := data.sequence_length):
        for key in ("vocab_size", "max_seq_len"):
            if getattr(model, key) is None:
                yield Conflict((f"model.{key}",), "your own dataset does not tell raytrain this size. Set it.")
        return
    if model.max_seq_len and model.max_seq_len < length and not data.leaves_length_open:
        yield Conflict(
            ("model.max_seq_len", "data.seq_len"), f"is less than data.seq_len ({length}). Raise or remove it."
        )
    vocabulary = data.least_vocab_size
    if model.vocab_size and model.vocab_size < vocabulary:
        yield Conflict(
            ("model.vocab_size", "data.vocab_size", "data.tokenizer"),
            f"is less than the data's {vocabulary:,} tokens. Raise or remove it.",
        )


@rules.add
def sample_needs_a_tokenizer(sample: Sample | None, data: Loading) -> Conflicts:
    if sample and (not data.parts or data.task):
        yield Conflict(("sample",), "needs `text`, `chat` or `tokens` data. Set `sample` to null.")


@rules.add
def early_stopping_needs_evaluations(train: Train, eval: Eval) -> Conflicts:
    if train.early_stopping and not eval.every:
        yield Conflict(("train.early_stopping", "eval.every"), "there is no evaluation to go by. Set eval.every.")


@rules.add
def metrics_have_names_of_their_own(eval: Eval) -> Conflicts:
    for name in eval.metrics.keys() & {"loss", "perplexity"}:
        yield Conflict((f"eval.metrics.{name}",), f"raytrain records val/{name} itself. Choose another name.")


@rules.add
def only_a_pretrained_model_has_a_revision(model: Section) -> Conflicts:
    if isinstance(model, HuggingFace) and model.revision and not model.pretrained:
        yield Conflict(("model.revision",), "this belongs to model.pretrained. Set that, or remove this.")


@rules.add
def decay_goes_down(lr_scheduler: Section, optimizer: Section) -> Conflicts:
    if not isinstance(lr_scheduler, Decay) or not isinstance(optimizer, Descent):
        return
    # Which default rate applies depends on the stored runs. `check_default_rate` judges it once that is known.
    peak = optimizer.lr if "lr" in optimizer.model_fields_set else max(optimizer.lr, *DEFAULT_RATES.values())
    if lr_scheduler.min_lr > peak:
        yield Conflict(("lr_scheduler.min_lr", "optimizer.lr"), f"is above optimizer.lr ({peak:g}). Lower it.")


@rules.add
def warmup_ends_before_the_decay(lr_scheduler: Section, train: Train) -> Conflicts:
    if isinstance(lr_scheduler, WarmUp) and lr_scheduler.start_lr is not None and not lr_scheduler.warmup:
        yield Conflict(
            ("lr_scheduler.start_lr", "lr_scheduler.warmup"), "has no effect without a warm-up. Set `warmup` too."
        )
    if isinstance(lr_scheduler, Wsd) and train.max_steps:
        warmup, decay = (in_steps(part, train.max_steps) for part in (lr_scheduler.warmup, lr_scheduler.decay))
        if warmup + decay > train.max_steps:
            yield Conflict(
                ("lr_scheduler.decay", "lr_scheduler.warmup", "train.max_steps"),
                f"{warmup} steps of warm-up and {decay} of decay exceed the run's {train.max_steps}. Shorten one.",
            )


@rules.add
def hugging_face_model_has_one_source(model: Section) -> Conflicts:
    if not isinstance(model, HuggingFace):
        return
    keys = ("model.config", "model.pretrained")
    if model.pretrained and isinstance(model.config, str):
        yield Conflict(keys, "`pretrained` brings its own configuration. Give a mapping of changes to it, or nothing.")
    if not model.pretrained and not isinstance(model.config, str) and "model_type" not in (model.config or {}):
        yield Conflict(keys, "set model.pretrained, or for random weights a `config` such as {model_type: gpt2}.")


@rules.add
def only_a_frozen_base_is_quantized(model: Section) -> Conflicts:
    if isinstance(model, FromHub) and model.quantize and not (model.lora and getattr(model, "pretrained", None)):
        message = "it is for the frozen weights of a pretrained model. Set model.pretrained and model.lora."
        yield Conflict(("model.quantize",), message)


@rules.add
def a_revision_is_of_an_adapter(model: Section) -> Conflicts:
    if (lora := getattr(model, "lora", None)) and lora.revision and not lora.pretrained:
        yield Conflict(("model.lora.revision",), "this belongs to model.lora.pretrained. Set that, or remove this.")


def may_change_in_mid_run(key: str) -> bool:
    section, _, rest = key.partition(".")
    is_a_setting = section in ("optimizer", "lr_scheduler", "loss") and rest not in _DECIDE_THE_STATE
    return is_a_setting or key in _ALSO_MAY_CHANGE


@rules.add
def phases_follow_one_another(train: Train) -> Conflicts:
    choices = listed(["a setting of optimizer, lr_scheduler or loss", *_ALSO_MAY_CHANGE])
    for index, phase in enumerate(train.phases):
        if index and phase.after <= train.phases[index - 1].after:
            yield Conflict((f"train.phases.{index}.after",), "phases come in the order of their steps. Move this one.")
        for key in phase.set:
            if not may_change_in_mid_run(key):
                message = f"`{key}` cannot change in mid-run. Name {choices}."
                yield Conflict((f"train.phases.{index}.set",), message)
            elif key == "train.global_batch_size" and not train.max_steps:
                yield Conflict((f"train.phases.{index}.set",), "a batch size that changes needs train.max_steps.")


@rules.add
def spikes_are_watched_for(train: Train) -> Conflicts:
    for key in ("spike_threshold", "spike_lookback") if train.on_spike == "ignore" else ():
        if getattr(train, key) != Train.model_fields[key].default:
            yield Conflict(
                (f"train.{key}",), "it has no effect without `on_spike: rollback`. Set that, or remove this."
            )
