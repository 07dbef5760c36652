"""Layout rules for batch norm and for losses that need the whole global batch."""

from collections.abc import Sequence
from dataclasses import dataclass

from raytrain.config.layout import Layout
from raytrain.config.schema.experiment import Experiment
from raytrain.core.errors import InputError

_PER_MICROBATCH = "`train.batch_statistics: microbatch`"


@dataclass(frozen=True)
class BatchNeed:
    """Only a loss on gathered outputs allows gradient accumulation, since their gradients can be cached."""

    reason: str
    waiver: str
    """The setting that gives the promise up."""
    unsplit: tuple[str, ...] = ()
    """The axes that must have one worker."""
    gathers_outputs: bool = False
    or_else: str = ""

    def check(self, layout: Layout, global_batch_size: int) -> None:
        degrees, microbatches = layout.degrees, layout.microbatches(global_batch_size)
        if axis := next((axis for axis in self.unsplit if getattr(degrees, axis) > 1), None):
            split, hint = f"parallel.{axis} is {getattr(degrees, axis)}", "Train on one worker"
        elif microbatches > 1 and not self.gathers_outputs:
            split = f"each worker takes {microbatches} microbatches"
            hint = f"Set parallel.micro_batch_size to {global_batch_size // degrees.data}"
            hint += " and use no pipeline" * (degrees.pipeline > 1)
        else:
            return
        raise InputError(
            f"{self.reason}\nHere {split}, so the result would depend on the layout. "
            f"{hint}{self.or_else}, or accept that with {self.waiver}."
        )


MIXING_LOSS = BatchNeed(
    "loss: it, or one of eval.metrics, mixes samples: a sample's value changes with the others in its batch.",
    _PER_MICROBATCH,
    gathers_outputs=True,
)
MIXING_MODEL = BatchNeed(
    "model: it mixes samples: a sample's output, or the model's state, changes with the others in its batch.",
    _PER_MICROBATCH,
    unsplit=("data", "context"),
)
COUNTING_MODEL = BatchNeed("model: each forward pass changes its state, so a step must have just one.", _PER_MICROBATCH)


def batch_norm_need(experiment: Experiment, batch_norms: Sequence[str]) -> list[BatchNeed]:
    if not batch_norms or experiment.train.batch_statistics == "microbatch":
        return []
    reason = f"model: the batch norm `{batch_norms[0]}` needs the statistics of the whole global batch."
    return [BatchNeed(reason, _PER_MICROBATCH, or_else=", freeze the norms with model.freeze")]


def randomness_need(obstacle: str) -> BatchNeed:
    return BatchNeed(
        f"model: {obstacle}", "`train.exact_dropout: false`", unsplit=("data", "tensor", "pipeline", "context")
    )
