"""What a model's forward pass costs, and which layer ends it. Where its class does not tell, a trace does."""

import io
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout, suppress
from functools import cached_property

import torch
from torch import nn

from raytrain.config.plan import Arithmetic
from raytrain.core.batch import Batch, has_labels
from raytrain.core.blueprint import Blueprint
from raytrain.core.quiet import environment
from raytrain.data.buckets import padded_to
from raytrain.parallel.pipeline.program import Program
from raytrain.parallel.pipeline.tracing import Tracer
from raytrain.planner.estimates.anatomy import Anatomy
from raytrain.planner.estimates.dissection import dissect, guess

Trace = tuple[Batch, Program]


class Survey:
    def __init__(self, blueprint: Blueprint, example: Callable[[], Batch]) -> None:
        self.blueprint, self._module, self._example = blueprint, blueprint.module, example

    def arithmetic(self) -> Arithmetic:
        """The backward pass costs one forward pass for the activations, and one for the weights that are trained."""
        weights = list(self._module.parameters())
        passes = 2 + sum(w.numel() for w in weights if w.requires_grad) / max(sum(w.numel() for w in weights), 1)
        if not self.blueprint.attention_width and self._in_training:
            batch, program = self._in_training
            return Arithmetic(passes * sum(step.flops for step in program.steps) / (batch.tokens() or batch.size), 0)
        layers = [layer for layer in self._module.modules() if not isinstance(layer, nn.Embedding)]
        multiplied = sum(w.numel() for layer in layers for w in layer.parameters(recurse=False) if w.ndim > 1)
        return Arithmetic(passes * 2 * multiplied, 3 * 4 * self.blueprint.attention_width)

    def anatomy(self, styles: Mapping[str, str], length: int, precision: str, gpu: bool) -> Anatomy:
        """For samples of `length` tokens, if they are tokens."""
        with _on_trial():
            batch = self._example()
            batch = padded_to(batch, length) if batch.tokens() and length else batch
            return dissect(self.blueprint, styles, self.blueprint.adapt(batch), precision, gpu)
        return guess(self.blueprint, styles, max(length, 1), precision)

    @cached_property
    def most_classes(self) -> int:
        return max((layer.out_features for layer in self._module.modules() if isinstance(layer, nn.Linear)), default=0)

    @cached_property
    def output_layer(self) -> str | None:
        """The plain linear layer whose result the model returns as it is, in training and in evaluation."""
        name: str | None = "head"
        if not self.blueprint.is_built_in:
            name = _returned_layer(self._in_training)
            name = name if name and name == _returned_layer(self._trace(training=False)) else None
        return name if name and type(self._module.get_submodule(name)) is nn.Linear else None

    @cached_property
    def _in_training(self) -> Trace | None:
        return self._trace(training=True)

    def _trace(self, *, training: bool) -> Trace | None:
        module, blocks = self._module.train(training), self.blueprint.blocks
        leaves = [name for name, layer in module.named_modules() if name and next(layer.children(), None) is None]
        with _on_trial(), torch.set_grad_enabled(training):
            batch = self.blueprint.adapt(self._example())
            return batch, Tracer(module, [*blocks, *leaves], torch.device("cpu")).trace(batch, count_flops=training)
        return None


@contextmanager
def _on_trial() -> Iterator[None]:
    """Whatever goes wrong ends the block in silence: the model can be trained without, and workers explain a fault."""
    with suppress(Exception, SystemExit), redirect_stdout(io.StringIO()), environment({"PYTHONBREAKPOINT": "0"}):
        yield


def _returned_layer(trace: Trace | None) -> str | None:
    if not trace:
        return None
    batch, program = trace
    *steps, returning = program.steps
    output = returning.arguments[0][0]
    logits = output.get("logits") if isinstance(output, dict) else getattr(output, "logits", output)
    last = next((step for step in steps if step.results == (logits,)), None)
    if not last or not isinstance(last.target, str) or not (last.with_grad and last.with_autocast):
        return None
    is_only_use = not any(logits in step.reads or step.target == last.target for step in steps if step is not last)
    return last.target if is_only_use and has_labels(batch.target) else None
