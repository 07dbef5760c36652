"""From an experiment's `model` section to a blueprint."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Size, Tensor, nn
from torch.overrides import TorchFunctionMode

from raytrain.config.schema.base import UserCode
from raytrain.config.schema.experiment import Experiment
from raytrain.config.schema.learning import Gpt, Llama, Transformer, UserData
from raytrain.core import usercode
from raytrain.core.blueprint import Blueprint
from raytrain.core.devices import seed_generators
from raytrain.core.errors import InputError
from raytrain.core.seeds import derive_seed
from raytrain.models import gpt, llama
from raytrain.models.hugging_face import hugging_face_model
from raytrain.models.structure import find_blocks, find_chain


def build_model(experiment: Experiment, data_vocab_size: int | None) -> Blueprint:
    """A built-in model comes on the meta device. Any other comes with its initial weights."""
    config = experiment.model
    if isinstance(config, Gpt | Llama):
        return _built_in(config, experiment, data_vocab_size)
    if isinstance(config, UserCode):
        return _user_model(config, experiment.seed)
    return hugging_face_model(config, data_vocab_size, experiment.seed)


def _built_in(config: Gpt | Llama, experiment: Experiment, data_vocab_size: int | None) -> Blueprint:
    vocab_size, length = config.vocab_size or data_vocab_size, max_length(experiment)
    assert vocab_size
    with without_weights():
        module = (
            gpt.GptModel(config, vocab_size, length)
            if config.type == "gpt"
            else llama.LlamaModel(config, vocab_size, length)
        )
    blocks = tuple(f"blocks.{layer}" for layer in range(config.layers))
    return Blueprint(
        module,
        partial(_initial_value, config, experiment.seed),
        blocks,
        chain=("embed", *blocks, "norm", "head"),
        tensor_plan=gpt.TENSOR_PLAN if config.type == "gpt" else llama.TENSOR_PLAN,
    )


def max_length(experiment: Experiment) -> int:
    """The longest sequence that the experiment's built-in model reads."""
    assert isinstance(experiment.model, Transformer)
    length = experiment.model.max_seq_len or (not isinstance(experiment.data, UserData) and experiment.data.seq_len)
    assert length
    return length


def _initial_value(config: Transformer, seed: int, name: str, shape: Size) -> Tensor:
    """GPT-2's initialisation. Each matrix has a seed of its own, so a rank can make just those that it holds."""
    if len(shape) == 1:
        return torch.zeros(shape) if name.endswith(".bias") else torch.ones(shape)
    writes_to_residual = name.endswith((".out.weight", ".down.weight"))
    std = config.init_std / math.sqrt(2 * config.layers) if writes_to_residual else config.init_std
    return torch.empty(shape).normal_(0, std, generator=torch.Generator().manual_seed(derive_seed(seed, name)))


def _user_model(config: UserCode, seed: int) -> Blueprint:
    usercode.resolve(config.type)  # importing it may draw random numbers too
    seed_generators(seed)
    module = usercode.call(config.type, config.args)
    if not isinstance(module, nn.Module):
        raise InputError(f"{config.type} returned a {type(module).__name__}. Return a torch.nn.Module.")
    for parameter in module.parameters():
        if parameter.dtype in (torch.bfloat16, torch.float16):
            parameter.data = parameter.data.float()  # 16-bit weights would swallow small updates
    return Blueprint(module, blocks=find_blocks(module), chain=find_chain(module))


@contextmanager
def without_weights() -> Iterator[None]:
    """Build modules on the meta device."""
    with torch.device("meta"), _SkipInitialisation():
        yield


class _SkipInitialisation(TorchFunctionMode):
    """There is nothing to initialise on the meta device, and trying imports torch's compiler, which takes seconds."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", None) == "torch.nn.init":
            return args[0] if args else kwargs["tensor"]
        return func(*args, **(kwargs or {}))
