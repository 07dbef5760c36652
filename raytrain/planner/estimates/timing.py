"""A step's time and traffic: kernels at the device's rates, collectives as rings, and a pipeline's ramp."""

from collections.abc import Sequence
from dataclasses import dataclass

from raytrain.config.estimate import Traffic
from raytrain.planner.estimates.cost_profile import Cost
from raytrain.planner.estimates.machine import Interconnect
from raytrain.planner.estimates.shares import Case, Share

_FP32 = 4
_ATTENTION_BACK, _OTHERS_BACK = 2.5, 1.5
"""A backward pass, in forward passes."""
_COMPILED_MOVES, _COMPILED_CALLS = 0.4, 0.5
_FLOAT8_RATE = 1.5
"""Against 16 bits. The matrix units are twice as fast, and scaling and casting the factors takes some of that."""
_SELECTIVE_CALLS = 2
"""Uncompiled, it takes each kernel through Python to decide whether to keep the result."""
_FUSED_PASSES, _PLAIN_LOSS_BYTES = 4, 36
_UPDATE_PASSES = 10
"""Over weights, gradients and moments: for the norm, clipping and the optimizer."""
_HOST_BYTES_PER_S = 2e10
_NEVER_HIDDEN = 0.3
"""A collective that overlaps computation still takes some of the GPU's cores and of its memory's bandwidth."""
_CALLS_TO_SHARD, _CALLS_TO_SUM, _CALLS_TO_SCHEDULE = 25, 4, 15
"""The host's work for a sharded block, a tensor group's sum, and a pipeline stage, in kernels."""
_CALLS_TO_STEP = 50
"""Its work once in a step: the batch, the norm, clipping, the optimizer and the callbacks."""
_STATISTICS_PASS = 1 / 3
_DEFERRED_RAMP, _DEFERRED_CALLS = 1 / 3, 1.5


@dataclass(frozen=True)
class _Exchange:
    bytes: float = 0
    seconds: float = 0

    def __add__(self, other: "_Exchange") -> "_Exchange":
        return _Exchange(self.bytes + other.bytes, self.seconds + other.seconds)


def step_time(case: Case, shares: Sequence[Share]) -> tuple[dict[str, float], dict[str, Traffic]]:
    layout, machine, count = case.layout, case.machine, case.microbatches
    degrees = layout.degrees
    distinct = {id(share): share for share in shares}
    work = {key: _microbatch(case, share) for key, share in distinct.items()}
    busiest = max(work, key=lambda key: sum(work[key].values()))
    seconds = {purpose: count * spent for purpose, spent in work[busiest].items()}

    others = sum(sum(work[id(share)].values()) for share in shares) - sum(work[busiest].values())
    ramp = _DEFERRED_RAMP if layout.defers_gradients(is_compiled=case.is_compiled) else 1
    if case.has_statistics_pass:
        seconds["computing"] *= 1 + _STATISTICS_PASS
    if case.experiment.loss.keeps_initial_weights or case.experiment.loss.frozen_model:
        seconds["computing"] *= 1 + _STATISTICS_PASS  # a forward pass, taken to be of a model of this size
    seconds["idle stages"] = others / layout.chunks * ramp

    data = max((_data_exchange(case, share) for share in distinct.values()), key=lambda one: one.seconds)
    # DDP overlaps the last backward pass, and FSDP every pass. A CPU has to do its own sending.
    overlapped = 0.8 if degrees.shard > 1 else 0.6 / count * (degrees.pipeline == 1)
    cover = count * sum(work[busiest].values()) * overlapped * machine.gpu
    seconds["data traffic"] = max(data.seconds - cover, _NEVER_HIDDEN * data.seconds)
    seconds["the update"] = max(_update(case, share) for share in distinct.values())

    strides = degrees.strides | dict.fromkeys(["data", "expert"], degrees.tensor)
    sent = {
        "data": data.bytes,
        "expert": count * max(_expert_exchange(case, share).bytes for share in distinct.values()),
        "context": count * max(_context_exchange(case, share).bytes for share in distinct.values()),
        "tensor": count * max(_tensor_exchange(case, share).bytes for share in distinct.values()),
        "pipeline": max(count * _stage_exchange(case, s).bytes + _FP32 * s.tied for s in distinct.values()),
    }
    sizes = {axis: getattr(degrees, axis) for axis in sent} | {"data": degrees.copies}
    return seconds, {
        axis: Traffic(sent[axis], machine.leaves_node(size, strides[axis])) for axis, size in sizes.items() if size > 1
    }


def _microbatch(case: Case, share: Share) -> dict[str, float]:
    layout, machine, samples = case.layout, case.machine, case.samples
    in_float8 = machine.gpu and case.experiment.performance.float8

    def products(cost: Cost, back: bool) -> float:
        flops, attention = (cost.products_back, _ATTENTION_BACK) if back else (cost.products, 1)
        rate = machine.product_flops * (_FLOAT8_RATE if in_float8 and cost is share.blocks else 1)
        return samples * (flops / rate + attention * cost.attention / machine.attention_flops)

    def others(cost: Cost, is_compiled: bool) -> float:
        moved = samples * cost.moved * (_COMPILED_MOVES if is_compiled else 1)
        return (moved + 3 * cost.casts) / machine.bytes_per_s  # FSDP casts less, and copies what it gathers instead

    blocks, outer = share.blocks, share.outer
    passes = sum(products(cost, back) for cost in (blocks, outer) for back in (False, True))
    passes += (1 + _OTHERS_BACK) * (others(blocks, case.is_compiled) + others(outer, False))
    # Each microbatch reads the weights twice, writes their gradients, and adds those to the earlier ones.
    moved = case.number_bytes * (2 * share.weights + share.trained) + 3 * _FP32 * share.trained * (
        case.microbatches > 1
    )
    if share.head is not None:
        is_lean = case.is_fused or case.is_compiled
        moved += case.rows * case.classes * (_FUSED_PASSES * case.number_bytes if is_lean else _PLAIN_LOSS_BYTES)
    passes += moved / machine.bytes_per_s

    again = others(blocks, case.is_compiled) * (layout.activation_checkpointing != "none")
    again += products(blocks, back=False) * (layout.activation_checkpointing == "full")
    calls, calls_again = _calls(case, share)
    host = machine.call_s * (not case.is_replayed)
    if machine.gpu:  # the host queues kernels while the device runs them
        passes, again = passes + machine.kernel_s * calls, again + machine.kernel_s * calls_again
        passes, total = max(passes, host * calls), max(passes + again, host * (calls + calls_again))
        again = total - passes
    else:
        passes, again = passes + host * calls, again + host * calls_again
    return {
        "computing": passes,
        "recomputing": again,
        "tensor traffic": _tensor_exchange(case, share).seconds,
        "expert traffic": _expert_exchange(case, share).seconds,
        "context traffic": _context_exchange(case, share).seconds,
        "pipeline traffic": _stage_exchange(case, share).seconds,
    }


def _calls(case: Case, share: Share) -> tuple[float, float]:
    layout, degrees = case.layout, case.layout.degrees
    in_blocks = share.blocks.calls * (_COMPILED_CALLS if case.is_compiled else 1)
    is_deferred = layout.defers_gradients(is_compiled=case.is_compiled)
    calls = (in_blocks + share.outer.calls) * (_DEFERRED_CALLS if is_deferred else 1)
    calls += _CALLS_TO_SHARD * (share.block_count + 1) * (degrees.shard > 1)
    calls += _CALLS_TO_SUM * share.blocks.sums * (degrees.tensor > 1) * (1 + layout.sequence)
    calls += _CALLS_TO_SCHEDULE * layout.chunks * (degrees.pipeline > 1)
    again = {"none": 0, "full": 0.5, "selective": 0.5 if case.is_compiled else _SELECTIVE_CALLS}[
        layout.activation_checkpointing
    ]
    return calls, again * in_blocks


def _ring(link: Interconnect, size: int, whole_bytes: float, collectives: float) -> _Exchange:
    """Gathering a whole, or scattering its sum. An all-reduce is one of each."""
    sent = whole_bytes * (size - 1) / size
    return _Exchange(sent, sent / link.bytes_per_s + collectives * (size - 1) * link.latency_s)


def _tensor_exchange(case: Case, share: Share) -> _Exchange:
    """A row layer's result is summed in the arithmetic's type, and the gradient of a column layer's input in fp32."""
    size, again = case.layout.degrees.tensor, case.layout.activation_checkpointing != "none"
    numbers, sums = share.blocks.summed + share.outer.summed, share.blocks.sums + share.outer.sums
    whole = 2 * (case.number_bytes + _FP32) * (numbers + again * share.blocks.summed / 2) * case.samples
    return _ring(case.machine.link(size, 1), size, whole, 4 * sums + 2 * again * share.blocks.sums)


def _expert_exchange(case: Case, share: Share) -> _Exchange:
    """There and back, for each choice of an expert."""
    return _all_to_all(case, case.layout.degrees.expert, 2 * share.blocks.routed, 3 * share.block_count)


def _context_exchange(case: Case, share: Share) -> _Exchange:
    return _all_to_all(case, case.layout.degrees.context, share.blocks.attended, 4 * share.block_count)


def _all_to_all(case: Case, size: int, numbers: float, collectives: int) -> _Exchange:
    passes = 2 + (case.layout.activation_checkpointing != "none")
    link = case.machine.link(size, case.layout.degrees.tensor)
    return _ring(
        link, size, passes * case.number_bytes * case.samples * numbers, passes * collectives / max(size - 1, 1)
    )


def _stage_exchange(case: Case, share: Share) -> _Exchange:
    degrees = case.layout.degrees
    link = case.machine.link(degrees.pipeline, degrees.copies * degrees.tensor)
    sent = case.samples * (share.sent + share.received)
    return _Exchange(sent, sent / link.bytes_per_s + 2 * case.layout.chunks * link.latency_s * bool(sent))


def _data_exchange(case: Case, share: Share) -> _Exchange:
    degrees, machine = case.layout.degrees, case.machine
    experts = share.experts
    # Each microbatch gathers the blocks twice, and exchanges its own gradients, in fp32.
    gathered, trained = (
        2 * (share.blocks.gathered - experts.gathered) + share.outer.gathered,
        share.trained - experts.trained,
    )
    dense = _among_copies(case, share, degrees.shard, degrees.tensor, gathered, trained)
    of_experts = _Exchange()
    if experts.weights:
        stride = degrees.expert * degrees.tensor
        of_experts = _among_copies(case, share, degrees.expert_shard, stride, 2 * experts.gathered, experts.trained)
    tied = _ring(machine.link(degrees.pipeline, degrees.copies * degrees.tensor), 2, 2 * _FP32 * share.tied, 2)
    return dense + of_experts + _Exchange(0, tied.seconds * (degrees.pipeline > 1))


def _among_copies(case: Case, share: Share, shards: int, stride: int, gathered: float, trained: float) -> _Exchange:
    degrees, machine = case.layout.degrees, case.machine
    replicas, rounds = degrees.copies * degrees.tensor // stride // shards, case.microbatches if shards > 1 else 1
    whole, collectives = rounds * (gathered + _FP32 * trained), 3 * rounds * (share.block_count + 1)
    among_shards = _ring(machine.link(shards, stride), shards, whole, collectives)
    among_shards = _Exchange(among_shards.bytes, among_shards.seconds * machine.fsdp_cost)
    summed = 2 * rounds * _FP32 * trained / shards
    return among_shards + _ring(machine.link(replicas, stride * shards), replicas, summed, 2 * rounds)


def _update(case: Case, share: Share) -> float:
    on_host = case.machine.gpu and case.experiment.performance.offload
    moved = _UPDATE_PASSES * _FP32 * share.stored("trained", case.layout.degrees)
    seconds = moved / (_HOST_BYTES_PER_S if on_host else case.machine.bytes_per_s)
    return max(seconds, _CALLS_TO_STEP * case.machine.call_s * case.machine.gpu)
