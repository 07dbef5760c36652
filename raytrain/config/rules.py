"""Values that are valid one by one, but cannot work together.

A rule takes the sections that its parameters name, so it can run while other sections of the file are still wrong.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from raytrain.config.layout import degrees, divisors, fewest_microbatches
from raytrain.config.schema.base import Section, UserCode
from raytrain.config.schema.learning import (
    Decay,
    Descent,
    Llama,
    SyntheticData,
    TextData,
    Train,
    Transformer,
    WarmUp,
    Wsd,
    in_steps,
)
from raytrain.config.schema.running import Parallel, Sample, Scaling
from raytrain.core.text import counted, listed


@dataclass(frozen=True)
class Conflict:
    keys: tuple[str, ...]
    """The keys involved, the likeliest culprit first."""
    message: str


Conflicts = Iterator[Conflict]
_RULES: list[Callable[..., Conflicts]] = []
_LAYOUT = ("scaling.num_workers", "parallel.data", "parallel.pipeline")


def conflicts(sections: Mapping[str, Any]) -> Conflicts:
    for check in _RULES:
        names = inspect.signature(check).parameters
        if all(name in sections for name in names):
            yield from check(*(sections[name] for name in names))


def rule(check: Callable[..., Conflicts]) -> Callable[..., Conflicts]:
    _RULES.append(check)
    return check


def _near(target: int, choices: list[int]) -> str:
    return listed(sorted(sorted(choices, key=lambda choice: abs(choice - target))[:3]))


@rule
def run_has_one_length(train: Train) -> Conflicts:
    keys = ("train.max_steps", "train.epochs", "train.max_tokens")
    given = [key for key in keys if getattr(train, key.removeprefix("train.")) is not None]
    if not given:
        yield Conflict(keys, "the run has no length. Set `max_steps`, `epochs` or `max_tokens` under `train`.")
    if len(given) > 1:
        yield Conflict((*given,), f"{listed(given, 'and')} each give a length. Keep one, and set the rest to null.")


@rule
def heads_divide_the_width(model: Section) -> Conflicts:
    if not isinstance(model, Transformer):
        return
    if model.hidden % model.heads:
        yield Conflict(
            ("model.heads", "model.hidden"),
            f"{model.heads} heads do not divide model.hidden ({model.hidden}). "
            f"Use {_near(model.heads, divisors(model.hidden))} heads.",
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
            f"Use {_near(model.kv_heads, divisors(model.heads))}.",
        )


@rule
def model_can_read_the_data(model: Section, data: Section) -> Conflicts:
    if not isinstance(model, Transformer):
        return
    if isinstance(data, UserCode):
        for key in ("vocab_size", "max_seq_len"):
            if getattr(model, key) is None:
                yield Conflict((f"model.{key}",), "your own dataset does not tell raytrain this size. Set it.")
        return
    assert isinstance(data, TextData | SyntheticData)
    if model.max_seq_len and model.max_seq_len < data.seq_len:
        yield Conflict(
            ("model.max_seq_len", "data.seq_len"), f"is less than data.seq_len ({data.seq_len}). Raise or remove it."
        )
    vocabulary = data.vocab_size if isinstance(data, SyntheticData) else {"byte": 256, "char": 1}[data.tokenizer]
    if model.vocab_size and model.vocab_size < vocabulary:
        yield Conflict(
            ("model.vocab_size", "data.vocab_size", "data.tokenizer"),
            f"is less than the data's {vocabulary:,} tokens. Raise or remove it.",
        )


@rule
def lengths_form_a_range(data: Section) -> Conflicts:
    if isinstance(data, SyntheticData) and data.min_seq_len and data.min_seq_len > data.seq_len:
        yield Conflict(("data.min_seq_len", "data.seq_len"), f"is more than data.seq_len ({data.seq_len}). Lower it.")


@rule
def sample_needs_a_language_model(sample: Sample | None, model: Section, data: Section) -> Conflicts:
    if sample and not (isinstance(model, Transformer) and isinstance(data, TextData)):
        yield Conflict(("sample",), "needs a built-in model and `text` data. Set `sample` to null.")


@rule
def decay_goes_down(lr_scheduler: Section, optimizer: Section) -> Conflicts:
    if isinstance(lr_scheduler, Decay) and isinstance(optimizer, Descent) and lr_scheduler.min_lr > optimizer.lr:
        yield Conflict(("lr_scheduler.min_lr", "optimizer.lr"), f"is above optimizer.lr ({optimizer.lr:g}). Lower it.")


@rule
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


@rule
def workers_fill_the_layout(parallel: Parallel, scaling: Scaling) -> Conflicts:
    layout = degrees(parallel, scaling.num_workers)
    if scaling.num_workers not in ("auto", layout.workers):
        yield Conflict(
            _LAYOUT,
            f"{counted(int(scaling.num_workers), 'worker')} cannot form data {parallel.data} x pipeline "
            f"{parallel.pipeline}. Set scaling.num_workers to {layout.workers}, or change those degrees.",
        )


@rule
def gpus_are_asked_for_once(scaling: Scaling) -> Conflicts:
    if scaling.resources_per_worker.get("GPU", 1) != 1 or (
        "GPU" in scaling.resources_per_worker and not scaling.use_gpu
    ):
        yield Conflict(
            ("scaling.resources_per_worker.GPU", "scaling.use_gpu"),
            "a worker drives one GPU or none. Remove this, and set scaling.use_gpu and scaling.num_workers.",
        )


@rule
def batch_divides_among_workers(train: Train, parallel: Parallel, scaling: Scaling) -> Conflicts:
    layout, batch = degrees(parallel, scaling.num_workers), train.global_batch_size
    share, remainder = divmod(batch, layout.data)
    if remainder:
        multiples = [count * layout.data for count in (share, share + 1) if count]
        yield Conflict(
            ("train.global_batch_size", *_LAYOUT),
            f"{counted(batch, 'sample')} cannot be divided among {layout.data} data-parallel workers. "
            f"Use {listed(multiples)}, or change the number of workers.",
        )
        return

    micro = 1 if parallel.micro_batch_size == "auto" else parallel.micro_batch_size
    needed = fewest_microbatches(parallel, layout.pipeline)
    keys = ("parallel.micro_batch_size", "train.global_batch_size", "parallel.schedule", *_LAYOUT)
    if share % micro:
        yield Conflict(
            keys,
            f"{micro} does not divide a worker's {counted(share, 'sample')} (a global batch of {batch} over "
            f"{layout.data}). Use {_near(micro, divisors(share))}, or auto.",
        )
    elif share // micro < needed:
        yield Conflict(
            keys,
            f"this pipeline needs at least {needed} microbatches, and {counted(share, 'sample')} in "
            f"microbatches of {micro} give {share // micro}. Raise train.global_batch_size, lower "
            "parallel.micro_batch_size, or use `schedule: gpipe`.",
        )


@rule
def stages_have_layers(model: Section, parallel: Parallel, scaling: Scaling) -> Conflicts:
    stages = degrees(parallel, scaling.num_workers).pipeline
    if isinstance(model, Transformer) and model.layers < stages:
        yield Conflict(
            ("parallel.pipeline", "model.layers"),
            f"{stages} stages need at least {stages} layers, and the model has {model.layers}. Use fewer stages.",
        )
    if isinstance(model, UserCode) and stages > 1:
        yield Conflict(("parallel.pipeline",), "only built-in models can be split into stages. Set it to 1.")
