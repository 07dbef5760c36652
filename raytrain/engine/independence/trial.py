"""Forward passes before step 1, on a few samples, that show what a model draws and whether it mixes samples."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from raytrain.config.plan import Plan
from raytrain.config.schema.base import UserCode
from raytrain.core.errors import RaytrainError
from raytrain.data.batches import Batches
from raytrain.data.buckets import padded_to
from raytrain.data.samples import SampleSource
from raytrain.engine.independence.snapshot import Snapshot
from raytrain.engine.objectives.losses import build_loss
from raytrain.engine.objectives.predictions import is_per_sample
from raytrain.models.modes import evaluation_mode
from raytrain.parallel.dropout.draws import Draws
from raytrain.parallel.dropout.positions import LOSS
from raytrain.parallel.executor import Score, running
from raytrain.tensors import devices
from raytrain.tensors.batch import Batch, Probe, map_tensors
from raytrain.tensors.model_spec import ModelSpec

log = logging.getLogger(__name__)

_MOST_SAMPLES, _MOST_TOKENS, _SHORT_LENGTH = 8, 4096, 64
_MANY_SAMPLES, _MOST_ELEMENTS = 64, 1 << 21
Forward = Callable[[list[Batch], Score], None]


@dataclass(frozen=True)
class TrialSamples:
    """The first step's first samples."""

    few: Batch
    others: Batch
    """As many as `few`."""
    groups: Sequence[Batch] = ()
    """Of twice as many. There are none if the user's code takes only batches of one size."""
    many: Batch | None = None
    """Some of them, repeated: a user's code may mix only samples of one class, or only in a larger batch."""

    @classmethod
    def of(cls, plan: Plan, source: SampleSource, trial: "TrialPass") -> "TrialSamples":
        experiment, micro = plan.experiment, plan.micro_batch_size
        ranks = max(experiment.train.global_batch_size // _MOST_SAMPLES, 1)
        batch = Batches(source, experiment, ranks=ranks).train(step=1).ungrouped().rows(0, _MOST_SAMPLES)
        length = batch.tokens() // batch.size
        if not isinstance(experiment.model, UserCode) and not experiment.reads_logits:
            # These models may be large. They take any batch, and a short one shows as much as a long one.
            is_cut = length > _SHORT_LENGTH and trial.spec.description["task"] == "causal"
            pair = (padded_to(batch, _SHORT_LENGTH) if is_cut else batch).resized(2)
            return cls(pair.rows(0, 1), pair.rows(1, 2), [pair])

        # A user's code may need its samples in pairs, or squeeze a single one.
        half = min(micro, 3) if micro % 2 else 4 if micro % 4 == 0 and 8 * length <= _MOST_TOKENS else 2
        batch = batch.resized(max(batch.size // (2 * half), 1) * 2 * half)
        groups, (few, others, *_) = batch.split(2 * half), batch.split(half)
        # Code that takes one sample at a time cannot mix them, and code that takes the whole batch may.
        is_whole = plan.degrees.workers == plan.microbatches == 1
        if (micro == 1 or is_whole) and not (trial.takes(few) and trial.takes(groups[0])):
            if micro > 1:
                few = others = Batches(source, experiment).train(step=1)
            return cls(few, others)
        many = _repeated(batch, half, plan)
        return cls(few, others, groups, many if not is_whole and trial.takes(many) else None)


def _repeated(batch: Batch, half: int, plan: Plan) -> Batch:
    """Up to the size of the global batch, if the samples are small. Each half has whole repetitions."""
    elements = sum(map(Tensor.numel, batch.input_tensors()))
    wanted = min(plan.experiment.train.global_batch_size, max(plan.micro_batch_size, _MANY_SAMPLES))
    fitting = min(_MOST_TOKENS // max(batch.tokens(), 1), _MOST_ELEMENTS // max(elements, 1))
    if fitting < 2:
        return batch.rows(0, half).resized(2 * half)
    return batch.resized(2 * batch.size * max(min(wanted // batch.size, fitting) // 2, 1))


@dataclass(frozen=True)
class TrialOutput:
    output: Any = None
    """Only a pipeline's last stage has one."""
    values: Sequence[Tensor] = ()
    """Unreduced, of each term of the user's loss and metrics."""
    changes: Mapping[str, Tensor] = field(default_factory=dict)
    """What this pass, and any just before it, added to buffers and weights."""


class TrialPass:
    """Runs microbatches as a step would, and leaves the model as it was."""

    def __init__(self, plan: Plan, spec: ModelSpec, draws: Draws, forward: Forward, device: torch.device) -> None:
        self.spec, self.draws = spec, draws
        self.in_fp32 = True
        self._plan, self._forward, self._device = plan, forward, device
        loss, metrics = plan.experiment.loss, plan.experiment.eval.own_metrics
        self._loss = (
            build_loss(loss, device) if isinstance(loss, UserCode) and plan.experiment.task != "embedding" else None
        )
        self._metrics = [build_loss(metric, device) for metric in metrics.values() if is_per_sample(metric)]

    @classmethod
    def of_plain_model(cls, plan: Plan, spec: ModelSpec, draws: Draws, device: torch.device) -> "TrialPass":
        def forward(microbatches: list[Batch], score: Score) -> None:
            for number, microbatch in enumerate(map(spec.adapt, microbatches)):
                with running(device, plan.precision, None, microbatch), draws.running(microbatch):
                    output = spec.module(*microbatch.args, **microbatch.kwargs)
                score(number, output)

        return cls(plan, spec, draws, forward, device)

    def takes(self, batch: Batch) -> bool:
        """Whether the code runs on that many samples. Of a pipeline's stages, only one would learn that it does not."""
        try:
            self.run(batch)
        except Exception as error:
            if isinstance(error, RaytrainError) or self._plan.pipeline:
                raise
            log.info("the trial before step 1 leaves out batches of %d, which raised %r", batch.size, error)
            self.in_fp32 = True
            return False
        return True

    def run(self, *batches: Batch, training: bool = True) -> list[TrialOutput]:
        """Each finds the model as the one before it has left it."""
        samples = max(batch.size for batch in batches)
        try:
            with self._as_in_a_step(samples, training) as snapshot:
                return [replace(self._pass(batch), changes=snapshot.changes()) for batch in batches]
        except RaytrainError:
            raise
        except Exception as error:
            plan = self._plan
            # Some kernels take 16 bits only. Another stage would not know of the second try.
            if self.in_fp32 and plan.precision != "fp32" and not plan.pipeline:
                log.info("the trial before step 1 is repeated in %s, since fp32 raised %r", plan.precision, error)
                self.in_fp32 = False
                return self.run(*batches, training=training)
            error.add_note(
                f"This was a trial on {samples} samples, before step 1. If only the trial fails, "
                "`train.exact_dropout: false` with `train.batch_statistics: microbatch` leaves it out."
            )
            raise

    def _pass(self, batch: Batch) -> TrialOutput:
        probe, result = Probe(**vars(batch.to(self._device)), in_fp32=self.in_fp32), TrialOutput()

        def score(_number: int, output: Any) -> Tensor:
            nonlocal result
            with self.draws.running(probe, LOSS):
                terms = [self._loss(output, probe.target)] if self._loss else []
                output = map_tensors(Tensor.detach, output)
                with torch.no_grad():
                    terms += [metric(output, probe.target) for metric in self._metrics]
            result = TrialOutput(output, [values.detach() for named in terms for values in named.values()])
            return torch.zeros(())

        self._forward([probe], score)
        return result

    @contextmanager
    def _as_in_a_step(self, samples: int, training: bool) -> Iterator[Snapshot]:
        """But for batch norm, whose statistics are known to mix samples."""
        module = self.spec.module
        snapshot, norms = Snapshot(module), nn.ModuleList(map(module.get_submodule, self.spec.batch_norms))
        exceeds_a_step = samples > self._plan.micro_batch_size and self._device.type != "cpu"
        devices.allow_tf32(self._device, allowed=False)
        try:
            with (
                torch.compiler.set_stance("force_eager"),
                evaluation_mode(norms if training else module),
                torch.set_grad_enabled(training),
                torch.autograd.graph.save_on_cpu() if exceeds_a_step else nullcontext(),
            ):
                yield snapshot
        finally:
            devices.allow_tf32(self._device, self._plan.experiment.performance.tf32)
            snapshot.restore()
