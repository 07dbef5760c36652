"""Everything that differs between CPUs and GPUs."""

import ctypes
import importlib.util
import math
import os
import random
import re
import resource
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import psutil
import torch

from raytrain.core.seeds import derive_seed
from raytrain.tensors.cpus import core_flops
from raytrain.tensors.gpus import known_gpu

T = TypeVar("T")

_M_MMAP_THRESHOLD, _LARGE_TENSOR_BYTES = -3, 1 << 20
_LONG_ENOUGH_TO_TIME_S = 0.008
_LONGEST_UNFUSED_ATTENTION = 256
_AUTOCAST_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Hardware:
    """What a worker's device can do."""

    name: str
    fast_bf16: bool
    can_compile: bool
    backends: tuple[str, ...] = ("gloo", "nccl")
    """The collective libraries that its build of torch has."""
    memory_bytes: float = math.inf
    """A GPU's own, or that of a CPU's whole machine."""
    has_float8: bool = True


def describe_hardware(gpu: bool) -> Hardware:
    backends = tuple(name for name in ("gloo", "nccl", "ucc") if torch.distributed.is_backend_available(name))
    if gpu:
        return Hardware(
            name=torch.cuda.get_device_name(),
            fast_bf16=torch.cuda.get_device_capability()[0] >= 8,
            can_compile=importlib.util.find_spec("triton") is not None and _has_program("CC", "gcc"),
            backends=backends,
            memory_bytes=torch.cuda.get_device_properties().total_memory,
            has_float8=torch.cuda.get_device_capability() >= ((9, 4) if torch.version.hip else (8, 9)),
        )
    features = torch.cpu.get_capabilities()
    return Hardware(
        name=str(features.get("cpu_name") or "CPU"),
        fast_bf16=any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "sve_bf16")),
        can_compile=_has_program("CXX", "clang++" if sys.platform == "darwin" else "g++"),
        backends=backends,
        memory_bytes=_host_memory_bytes(),
    )


def _host_memory_bytes() -> int:
    """Within its container's limit."""
    total = psutil.virtual_memory().total
    with suppress(OSError, ValueError):
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def _has_program(variable: str, default: str) -> bool:
    return shutil.which(os.environ.get(variable, default)) is not None


def count_gpus() -> int:
    return torch.cuda.device_count()


def count_cores() -> int:
    """The cores that this process may use, within its affinity mask and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


def default_backend(gpu: bool) -> str:
    return "nccl" if gpu else "gloo"


def worker_environment(gpu: bool, threads: int, memory_is_tight: bool) -> dict[str, str]:
    """Variables that must be set before a worker process starts."""
    variables = {"OMP_NUM_THREADS": str(threads)}
    if gpu or sys.platform != "linux":
        return variables
    if memory_is_tight:
        # Every large tensor gets a mapping of its own, so no freed one lingers as a hole in the heap.
        return variables | {"MALLOC_MMAP_THRESHOLD_": str(_LARGE_TENSOR_BYTES)}
    # glibc would hand large freed blocks back to the kernel, and each step would fault its activations in again.
    # Only its main arena can keep them, and Ray trains in another thread, which would get an arena of its own.
    return variables | {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40), "MALLOC_ARENA_MAX": "1"}


def map_large_tensors() -> None:
    """What `worker_environment` does where memory is tight, for a process that has started already."""
    with suppress(OSError, AttributeError):  # only glibc has it
        ctypes.CDLL("libc.so.6").mallopt(_M_MMAP_THRESHOLD, _LARGE_TENSOR_BYTES)


def occupy(device: torch.device, threads: int) -> None:
    torch.set_num_threads(threads)
    select(device)


def select(device: torch.device) -> None:
    """Each thread has a current GPU of its own, which is the first one until it is told otherwise."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def current_device(gpu: bool) -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if gpu else torch.device("cpu")


def allow_tf32(device: torch.device, allowed: bool) -> None:
    if device.type == "cuda":
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = allowed


@contextmanager
def tf32(device: torch.device, allowed: bool) -> Iterator[None]:
    """As a run would have it, in a process that goes on to other things."""
    before = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
    allow_tf32(device, allowed)
    try:
        yield
    finally:
        if device.type == "cuda":
            torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = before


def choose_attention_kernel(device: torch.device, precision: str, length: int) -> None:
    """The CPU's fused bf16 attention takes up to three times as long as plain matrix products do.

    Their memory grows with the square of the length, so they are used for short sequences only.
    """
    is_slow = device.type == "cpu" and precision == "bf16"
    unfused = is_slow and 0 < length <= _LONGEST_UNFUSED_ATTENTION
    torch.backends.cuda.enable_flash_sdp(not unfused)  # these two govern the CPU's kernels as well
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(unfused)


@contextmanager
def attention_kernel(device: torch.device, precision: str, length: int) -> Iterator[None]:
    """The kernel that a run would choose, in a process that goes on to other things."""
    choose_attention_kernel(device, precision, length)
    try:
        yield
    finally:
        choose_attention_kernel(device, "fp32", 0)


def attention_dtype(query: torch.Tensor, length: int) -> torch.dtype:
    """For lengths that keep changing. A CPU generates 16-bit code for each new one, which short ones do not repay."""
    return torch.float32 if query.is_cpu and length <= _LONGEST_UNFUSED_ATTENTION else query.dtype


def has_varlen_attention(query: torch.Tensor, value: torch.Tensor) -> bool:
    """Flash attention's variable-length kernel is for NVIDIA's GPUs from Ampere on, in 16 bits."""
    width = query.size(-1)
    suits = query.is_cuda and query.element_size() == 2 and width == value.size(-1) <= 256 and width % 8 == 0
    return suits and torch.version.cuda is not None and torch.cuda.get_device_capability(query.device)[0] >= 8


def has_grouped_products(rows: torch.Tensor, weights: torch.Tensor) -> bool:
    """torch's kernel for all experts at once takes bf16 from Ampere on, in rows of a multiple of 16 bytes."""
    suits = rows.is_cuda and rows.dtype == torch.bfloat16 and all(size % 8 == 0 for size in weights.shape[1:])
    return suits and len(rows) > 0 and torch.cuda.get_device_capability(rows.device)[0] >= 8


def autocast(device: torch.device, precision: str) -> AbstractContextManager[object]:
    dtype = _AUTOCAST_TYPES.get(precision)
    # The cache would hold a 16-bit copy of every weight for the whole forward pass, sharded or recomputed as it may be.
    return torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False)


def dtype_of(precision: str) -> torch.dtype:
    return _AUTOCAST_TYPES.get(precision, torch.float32)


def compute_dtype(tensor: torch.Tensor) -> torch.dtype:
    """What autocast would make of the tensor in a matrix product."""
    kind = tensor.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else tensor.dtype


def logits_budget(gpu: bool) -> int:
    """The bytes of logits that are enough to keep the matrix units busy."""
    return 1 << 30 if gpu else 128 << 20


def attention_scores_budget(device: torch.device) -> int | None:
    """How many scores attention that is written out may hold at a time. torch's own holds all of them on a CPU."""
    return 1 << 27 if device.type == "cuda" else None


def cached_numbers(device: torch.device) -> int:
    """How many fp32 numbers a chain of operations should take at a time."""
    return 1 << 23 if device.type == "cuda" else torch.get_num_threads() << 16


def add_product(total: torch.Tensor | None, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """In fp32, and in place if there is a total yet. Only a GPU can widen 16-bit products without a temporary."""
    if left.dtype == torch.float32:
        return left @ right if total is None else total.addmm_(left, right)
    if left.is_cuda:
        if total is None:
            return torch.mm(left, right, out_dtype=torch.float32)
        return torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    product = left @ right
    if total is None:
        return product.float()
    rows = max(cached_numbers(left.device) // right.size(1), 1)
    for part, addend in zip(total.split(rows), product.split(rows), strict=True):
        part += addend
    return total


def scale_all(tensors: list[torch.Tensor], factor: torch.Tensor) -> None:
    if tensors:
        torch._foreach_mul_(tensors, factor)  # one launch for all. torch's optimizers use it, under this private name


def record(function: Callable[[], T]) -> tuple[Callable[[], None], T]:
    """Gives what replays the function's kernels, and the result that each replay fills in."""
    graph, stream, random_state = torch.cuda.CUDAGraph(), torch.cuda.Stream(), torch.cuda.get_rng_state()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()  # compiling, and choosing kernels, cannot be recorded
    # Other threads go on pinning batches and copying checkpoints.
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        result = function()
    torch.cuda.set_rng_state(random_state)
    return graph.replay, result


def copies_asynchronously(device: torch.device) -> bool:
    """Whether batches are worth pinning, so that their copy to the device overlaps its work."""
    return device.type == "cuda"


def runs_ahead(device: torch.device) -> bool:
    """Whether the host queues work for the device, so that reading a result costs it that lead."""
    return device.type == "cuda"


def seed_generators(seed: int, device: torch.device | None = None) -> None:
    """Seed Python's, NumPy's and torch's global generators. `torch.manual_seed` is too slow to call per sample."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    seed_torch(seed, device)


def seed_torch(seed: int, device: torch.device | None) -> None:
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type == "cuda":
        torch.cuda.manual_seed(seed)


def generator_states(device: torch.device) -> object:
    """Those of Python, NumPy and torch, in a form that compares by value."""
    numpy: Any = np.random.get_state()
    return random.getstate(), numpy[1].tobytes(), numpy[2:], torch.get_rng_state().tolist(), generator_state(device)


def generator_state(device: torch.device) -> list[int]:
    return (torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()).tolist()


def branch_generator(stream: int, device: torch.device) -> None:
    """Move torch's generator on to a new seed, which ranks share if they name the same stream.

    Ranks that began with one seed and branch equally often can always meet again, whatever they drew in between: the
    seed's upper half counts the branchings alone. Being part of the generator's state, it also survives recomputation.
    """
    trunk = derive_seed(torch.initial_seed() >> 32) >> 32
    seed_torch(trunk << 32 | derive_seed(trunk, stream) % 2**32, device)


def squared_norm(tensors: list[torch.Tensor]) -> torch.Tensor:
    if tensors[0].is_cuda:
        return torch.nn.utils.get_total_norm(tensors).double().square()
    # On a CPU, torch's norm adds in a few running sums, and loses digits on large tensors. A dot product does not.
    return torch.stack([torch.dot(part, part).double() for t in tensors for part in t.flatten().split(1 << 20)]).sum()


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def attention_kernels() -> set[object]:
    import torch.nn.attention.varlen  # defines its operator

    aten = torch.ops.aten
    return {
        aten._scaled_dot_product_flash_attention_for_cpu.default,
        aten._scaled_dot_product_flash_attention.default,
        aten._scaled_dot_product_efficient_attention.default,
        aten._scaled_dot_product_cudnn_attention.default,
        torch.ops.torch_attn._varlen_attn.default,
    }


def peak_memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def gpu_load(device: torch.device) -> dict[str, float]:
    """Under the names of MLflow's system metrics. The utilization needs the `nvidia-ml-py` package."""
    if device.type != "cuda":
        return {}
    free, total = torch.cuda.mem_get_info(device)
    load = {"memory_usage_megabytes": (total - free) / 1e6, "memory_usage_percentage": 100 * (1 - free / total)}
    with suppress(Exception):  # NVML has errors of its own, for a partitioned GPU among others
        load["utilization_percentage"] = torch.cuda.utilization(device)
    return {f"gpu_{device.index}_{name}": value for name, value in load.items()}


def is_out_of_memory(error: BaseException) -> bool:
    said_so = re.search(
        r"DefaultCPUAllocator: (can't allocate|not enough) memory|CUDA error: out of memory", str(error)
    )
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or said_so is not None


def peak_flops(device: torch.device, precision: str, tf32: bool) -> float:
    """From a known GPU's data sheet or a CPU's instructions. Any other device's is timed."""
    if device.type == "cuda" and (gpu := known_gpu(torch.cuda.get_device_name(device))):
        return gpu.peak_flops(precision, tf32)
    if device.type == "cpu" and (core := core_flops(precision)):
        return core * torch.get_num_threads()
    return measured_flops(device, precision)


def measured_flops(device: torch.device, precision: str) -> float:
    """The best of a few products of square matrices, of the least size that takes some milliseconds."""

    def seconds(matrix: torch.Tensor) -> float:
        wait_for(device)
        began = time.perf_counter()
        torch.nn.functional.linear(matrix, matrix)
        wait_for(device)
        return time.perf_counter() - began

    generator = torch.Generator(device).manual_seed(0)
    for size in (256, 512, 1024, 2048, 4096, 8192):
        matrix = torch.randn(size, size, generator=generator, device=device).to(dtype_of(precision))
        if (best := min(seconds(matrix) for _ in range(4))) > _LONG_ENOUGH_TO_TIME_S:
            break
    return 2 * size**3 / best


def profiled_activities(device: torch.device) -> list[torch.profiler.ProfilerActivity]:
    kinds = torch.profiler.ProfilerActivity
    return [kinds.CPU, kinds.CUDA] if device.type == "cuda" else [kinds.CPU]


def own_times(events: Any, device: torch.device) -> list[tuple[str, int, float]]:
    """The name, calls and seconds of each of a CPU's operators, or of a GPU's kernels."""
    if device.type != "cuda":
        return [(event.key, event.count, event.self_cpu_time_total / 1e6) for event in events]
    kernels = [e for e in events if e.device_type == torch.profiler.DeviceType.CUDA and not e.is_user_annotation]
    return [(event.key, event.count, event.self_device_time_total / 1e6) for event in kernels]


def product_seconds(device: torch.device) -> float:
    """What a GPU takes for one large product, which shows whether it is throttled. Zero for a CPU."""
    if device.type != "cuda":
        return 0.0
    matrix, times = torch.ones(2048, 2048, device=device), []
    for _ in range(5):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        torch.mm(matrix, matrix)
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1000)
    return min(times)
