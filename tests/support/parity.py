"""Training on a layout, and holding it to the plain loop."""

import torch

from tests.support.experiments import experiment
from tests.support.ranks import train_on_ranks
from tests.support.reference import assert_matches, run_reference


def layout(text):
    """`data=2 shard=true` as overrides."""
    return [f"parallel.{setting}" for setting in text.split()]


def check(*overrides, **sections):
    tiny = experiment(*overrides, **sections)
    outcome = train_on_ranks(tiny, inspect=held_state)
    assert_matches(outcome, run_reference(tiny))
    assert_held_are(outcome.returned, outcome.weights())
    return outcome


def held_state(training):
    return training.parallel_model.state()


def assert_held_are(ranks, whole):
    """Every copy of every piece is exactly that part of the whole, so tied and replicated weights have not drifted."""
    for held in ranks:
        for name, piece in held.items():
            part = tuple(
                slice(start, start + size) for start, size in zip(piece.offset, piece.tensor.shape, strict=True)
            )
            assert torch.equal(piece.tensor.cpu(), whole[name][part]), name
