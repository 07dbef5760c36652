"""Giving each part of a model its keys while a microbatch runs."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial, update_wrapper
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from raytrain.core.seeds import derive_seed
from raytrain.parallel.dropout.bits import LOW_BITS, Axes, mix, odd, token_keys
from raytrain.parallel.dropout.mode import DrawMode, Scope
from raytrain.parallel.dropout.observation import Observation, UnitCall
from raytrain.parallel.dropout.positions import AROUND_UNITS, Position, units_of
from raytrain.tensors import devices
from raytrain.tensors.batch import Batch
from raytrain.tensors.model_spec import ModelSpec

_SCOPE_ARGUMENT = "_draw_scope"


class _Pass(NamedTuple):
    samples: Tensor
    """A hash for the step, and one for each of the microbatch's samples, or if they are packed, of its tokens."""
    mode: DrawMode
    """That of the code around the units."""


class Draws:
    """Does nothing until it is calibrated, which most models never need.

    A unit gets its scope as an argument, from a hook. So a checkpointed block has it again when it is recomputed, and a
    compiled one takes it as an input. Make this before the blocks are wrapped for either.
    """

    def __init__(self, spec: ModelSpec, device: torch.device, *, seeds_generators: bool = False) -> None:
        """`seeds_generators` is for code that may draw with functions that have no stand-in."""
        self.units = units_of(spec)
        self._model, self._device = spec.module, device
        self._seeds_generators = seeds_generators
        self._axes: Mapping[UnitCall, tuple[Axes, ...]] | None = None
        self.needs_rows = False
        """Whether its masks would change if several samples were packed into a row."""
        self._token_positions: Tensor | None = None
        self._observation: Observation | None = None
        self._hooks: list[Any] = []
        self._seed, self._seed_on_device = 0, torch.zeros((), dtype=torch.int64, device=device)
        self._pass: _Pass | None = None
        self._position, self._depth = Position(), 0
        for unit in self.units:
            # A closure would go on calling this module from a deep copy, such as a callback's running average.
            unit.forward = update_wrapper(partial(_in_its_scope, unit.forward), unit.forward)

    @property
    def is_active(self) -> bool:
        return self._axes is not None

    def activate(self, axes: Mapping[UnitCall, tuple[Axes, ...]], *, needs_rows: bool = True) -> None:
        self._axes, self.needs_rows = axes, needs_rows
        self._update_hooks()

    def release(self) -> None:
        """Leave a model that draws nothing as it was."""
        for unit in self.units:
            if isinstance(unit.forward, partial) and unit.forward.func is _in_its_scope:
                unit.forward = unit.forward.args[0]

    def seed(self, *purpose: int | str) -> None:
        """For a global batch. A CUDA graph reads the new value when it is replayed."""
        if self.is_active:
            self._seed = derive_seed(*purpose)
            self._seed_on_device.fill_(self._seed & LOW_BITS)

    @contextmanager
    def observing(self) -> Iterator[Observation]:
        """Within this, nothing is dropped, and the draws are noted."""
        self._observation = Observation(self._device)
        self._update_hooks()
        try:
            yield self._observation
        finally:
            self._observation = None
            self._update_hooks()

    @contextmanager
    def running(self, microbatch: Batch, unit: str = AROUND_UNITS) -> Iterator[None]:
        if not self.is_active and not self._observation:
            yield
            return
        first = microbatch.first * microbatch.rows_per_sample
        rows = torch.arange(first, first + microbatch.row_count + 1, device=self._device)
        rows[:1].zero_()
        self._token_positions = None
        if microbatch.origins is not None:
            rows = torch.cat([rows[:1], microbatch.origins[0, :, 0] + 1])
            self._token_positions = microbatch.origins[0, :, 1].clamp(min=0)
        samples = mix(mix(rows) ^ self._seed_on_device)
        self._position, self._depth = Position(unit), 0
        self._pass = _Pass(samples, DrawMode(self._scope(samples, self._position)))
        try:
            with self._pass.mode:
                yield
        finally:
            self._pass = None
        if self._observation:
            self._observation.check_generators()

    def seek(self, position: Position) -> None:
        """Go on from there, in a forward pass of which this rank runs a part."""
        if not self._pass:
            return
        samples, mode = self._pass
        if (position.unit, position.call) != (self._position.unit, self._position.call):
            mode.scope = self._scope(samples, position)
        self._position, mode.number = position, position.number

    @contextmanager
    def suspended(self) -> Iterator[None]:
        if self._pass:
            self._pass.mode.__exit__(None, None, None)
        try:
            yield
        finally:
            if self._pass:
                self._pass.mode.__enter__()

    def _scope(self, samples: Tensor, position: Position) -> Scope:
        place = UnitCall(self._model.training, position.unit, position.call)
        keys = odd(mix(samples ^ (derive_seed(position.unit, position.call) & LOW_BITS))).int()
        if self._seeds_generators:  # what they give to a whole batch is then the same on every rank and microbatch
            with self._observation.reseeding() if self._observation else nullcontext():
                devices.seed_generators(derive_seed(self._seed, position.unit, position.call), self._device)
        if self._observation:
            return Scope(keys, (), partial(self._observation.note, place))
        axes = (self._axes or {}).get(place, ())
        if self._token_positions is None:
            return Scope(keys, axes)
        return Scope(token_keys(keys, self._token_positions), tuple(one._replace(by_token=True) for one in axes))

    def _update_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        for unit in self.units if self.is_active or self._observation else ():
            self._hooks.append(unit.register_forward_pre_hook(self._enter, with_kwargs=True))
            self._hooks.append(unit.register_forward_hook(self._leave, prepend=True, always_call=True))

    def _enter(self, unit: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._depth += 1
        if not self._is_outermost():
            return None
        assert self._pass
        self._pass.mode.__exit__(None, None, None)
        inside = self._position.entering(self.units[unit])
        self._position = replace(self._position, calls=inside.calls)
        return args, kwargs | {_SCOPE_ARGUMENT: self._scope(self._pass.samples, inside)}

    def _leave(self, *_: Any) -> None:
        if self._is_outermost():
            assert self._pass
            self._pass.mode.__enter__()
        self._depth -= 1

    def _is_outermost(self) -> bool:
        """A unit that another one calls counts as a part of that."""
        return self._pass is not None and self._depth == 1 and self._position.unit == AROUND_UNITS


def _in_its_scope(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (scope := kwargs.pop(_SCOPE_ARGUMENT, None)) is None:
        return forward(*args, **kwargs)
    with DrawMode(scope):
        return forward(*args, **kwargs)
