"""Validation rules for the parallel layout and the workers."""

import math

from raytrain.config.layout import CHUNKED_SCHEDULES, degrees, divisors, microbatch_need, schedule_of, stage_count
from raytrain.config.rules.base import Conflict, Conflicts, Rules, near
from raytrain.config.schema.base import Section, UserCode
from raytrain.config.schema.evaluation import Eval
from raytrain.config.schema.learning import Train
from raytrain.config.schema.model import Llama, Transformer
from raytrain.config.schema.running import Parallel, Performance, Scaling
from raytrain.core.text import counted, listed

rules = Rules()
LAYOUT = ("scaling.num_workers", "parallel.data", "parallel.pipeline", "parallel.tensor", "parallel.context")


@rules.add
def workers_fill_the_layout(parallel: Parallel, scaling: Scaling) -> Conflicts:
    layout = degrees(parallel, scaling.stated_count)
    if scaling.stated_count not in (None, layout.workers):
        context = f" x context {parallel.context}" * (layout.context > 1)
        yield Conflict(
            LAYOUT,
            f"{counted(scaling.stated_count or 0, 'worker')} cannot form data {parallel.data} x pipeline "
            f"{parallel.pipeline} x tensor {parallel.tensor}{context}. Set scaling.num_workers to {layout.workers}, "
            "or change those degrees.",
        )
    elif layout.copies % layout.shard:
        yield Conflict(
            ("parallel.shard", *LAYOUT),
            f"groups of {layout.shard} do not divide {counted(layout.copies, 'data-parallel worker')}. "
            f"Use {near(layout.shard, divisors(layout.copies))}, or true.",
        )
    elif layout.data % layout.expert:
        yield Conflict(
            ("parallel.expert", *LAYOUT),
            f"{layout.expert} does not divide {counted(layout.data, 'data-parallel worker')}, among which the experts "
            f"are spread. Use {near(layout.expert, divisors(layout.data))}, or more workers.",
        )


@rules.add
def gpus_are_asked_for_once(scaling: Scaling) -> Conflicts:
    gpus = scaling.resources_per_worker.get("GPU")
    if gpus is not None and (gpus != 1 or not scaling.use_gpu):
        yield Conflict(
            ("scaling.resources_per_worker.GPU", "scaling.use_gpu"),
            "a worker drives one GPU or none. Remove this, and set scaling.use_gpu and scaling.num_workers.",
        )


@rules.add
def batch_divides_among_workers(train: Train, parallel: Parallel, scaling: Scaling) -> Conflicts:
    layout, batch = degrees(parallel, scaling.stated_count), train.global_batch_size
    share, remainder = divmod(batch, layout.data)
    if remainder:
        multiples = [count * layout.data for count in (share, share + 1) if count]
        yield Conflict(
            ("train.global_batch_size", *LAYOUT),
            f"{counted(batch, 'sample')} cannot be divided among {layout.data} data-parallel workers. "
            f"Use {listed(multiples)}, or change the number of workers.",
        )
        return

    micro = 1 if parallel.micro_batch_size == "auto" else parallel.micro_batch_size
    keys = ("parallel.micro_batch_size", "train.global_batch_size", "parallel.schedule", *LAYOUT)
    if share % micro:
        yield Conflict(
            keys,
            f"{micro} does not divide a worker's {counted(share, 'sample')} (a global batch of {batch} over "
            f"{layout.data}). Use {near(micro, divisors(share))}, or auto.",
        )
    elif need := microbatch_need(schedule_of(parallel), layout.pipeline, share // micro):
        yield Conflict(
            keys,
            f"this pipeline needs {need}, and {counted(share, 'sample')} in microbatches of {micro} give "
            f"{share // micro}. Change train.global_batch_size or parallel.micro_batch_size, or use `schedule: gpipe`.",
        )


@rules.add
def stages_suit_the_schedule(parallel: Parallel, scaling: Scaling) -> Conflicts:
    pipeline, schedule = degrees(parallel, scaling.stated_count).pipeline, schedule_of(parallel)
    if pipeline == 1:
        return
    stages = stage_count(parallel, pipeline)
    fixed = 2 if schedule == "zbv" else None if schedule in CHUNKED_SCHEDULES else 1
    if fixed and stages != fixed * pipeline:
        yield Conflict(
            ("parallel.chunks", "parallel.schedule"),
            f"`{schedule}` gives each worker {counted(fixed, 'stage')}. Remove this key, or use `interleaved`.",
        )
    elif parallel.split != "auto" and len(parallel.split) not in (stages - 1, stages):
        yield Conflict(
            ("parallel.split", "parallel.schedule", "parallel.chunks", *LAYOUT),
            f"{pipeline} workers under `{schedule}` have {stages} stages, and this names {len(parallel.split)}. "
            f"Name the {counted(stages - 1, 'module')} at which the stages after the first begin.",
        )


@rules.add
def stages_have_layers(model: Section, parallel: Parallel, scaling: Scaling) -> Conflicts:
    stages = stage_count(parallel, degrees(parallel, scaling.stated_count).pipeline)
    if isinstance(model, Transformer) and model.layers < stages and parallel.split == "auto":
        yield Conflict(
            ("parallel.pipeline", "model.layers", "parallel.schedule", "parallel.chunks"),
            f"{stages} stages need at least {stages} layers, and the model has {model.layers}. Use fewer stages.",
        )


@rules.add
def tensor_workers_divide_the_model(model: Section, parallel: Parallel, scaling: Scaling) -> Conflicts:
    tensor = degrees(parallel, scaling.stated_count).tensor
    if isinstance(model, UserCode) and tensor > 1 and not parallel.tensor_plan:
        yield Conflict(
            ("parallel.tensor", "parallel.tensor_plan"),
            'your own model needs parallel.tensor_plan, such as {"blocks.*.up": column, "blocks.*.down": row}.',
        )
    if not isinstance(model, Transformer):
        return
    if parallel.tensor_plan:
        yield Conflict(("parallel.tensor_plan",), "a built-in model has its own plan. Remove this key.")
    if parallel.sequence_dim != 1:
        yield Conflict(("parallel.sequence_dim",), "a built-in model's sequence is its axis 1. Remove this key.")
    kv_heads = (model.kv_heads if isinstance(model, Llama) else None) or model.heads
    if (shared := math.gcd(model.heads, kv_heads)) % tensor:
        heads = counted(model.heads, "head") if model.heads % tensor else counted(kv_heads, "key-value head")
        yield Conflict(
            ("parallel.tensor", "model.heads", "model.kv_heads"),
            f"{tensor} workers cannot share the model's {heads} evenly. Use {near(tensor, divisors(shared))}.",
        )


@rules.add
def context_workers_can_split_sequences(
    model: Section, loss: Section, eval: Eval, performance: Performance, parallel: Parallel, scaling: Scaling
) -> Conflicts:
    layout, keys = degrees(parallel, scaling.stated_count), ("parallel.context",)
    if layout.context == 1:
        return
    if isinstance(model, UserCode):
        yield Conflict(keys, "it is for built-in and `type: hf` models, whose attention is known. Remove it.")
    if isinstance(loss, UserCode) or eval.metrics:
        yield Conflict(keys, "your own loss or metrics would see only a part of each sequence. Remove one of the two.")
    if performance.length_buckets:
        yield Conflict((*keys, "performance.length_buckets"), "a part of a sequence cannot be padded. Remove one.")
    if getattr(model, "dropout", 0):
        yield Conflict((*keys, "model.dropout"), "attention's dropout needs whole sequences. Set model.dropout to 0.")
    if isinstance(model, Transformer) and (heads := model.heads // layout.tensor) % layout.context:
        yield Conflict(
            (*keys, "model.heads", "parallel.tensor"),
            f"{layout.context} workers cannot share {counted(heads, 'head')} evenly. "
            f"Use {near(layout.context, divisors(heads))}.",
        )
