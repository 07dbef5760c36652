"""Planning a run's second model: the teacher, or a reference other than its own initial weights."""

from collections.abc import Callable
from dataclasses import replace

from raytrain.config.layout import Layout
from raytrain.config.loader import blaming
from raytrain.config.plan import DataSummary, FrozenLayout
from raytrain.config.problems import ExperimentError
from raytrain.config.schema.experiment import Experiment
from raytrain.config.schema.loss import Distill
from raytrain.core.errors import InputError
from raytrain.core.hub import Repository
from raytrain.data.text.tokenizers import FAST, FastTokenizer, read_tokenizer
from raytrain.models.build import frozen_model_for
from raytrain.models.meta_device import without_weights
from raytrain.planner.model_analysis import ModelAnalysis
from raytrain.planner.partitioning import partition_model, tensor_styles
from raytrain.storage.location import Location
from raytrain.tensors.batch import Batch


class FrozenModel:
    def __init__(
        self,
        experiment: Experiment,
        data: DataSummary,
        trained: ModelAnalysis | None,
        example: Callable[[int], Batch],
        precision: str,
        gpu: bool,
    ) -> None:
        self._stated, self._experiment, self._example = experiment, experiment.with_frozen_model(), example
        self._key = f"loss.{experiment.loss.frozen_key}"
        with blaming(experiment, self._key):
            with without_weights():
                self._spec = spec = frozen_model_for(experiment)
            styles = tensor_styles(spec, self._experiment)
            self._analysis = ModelAnalysis(spec, lambda: example(2), styles, data.longest_sample, precision, gpu)
            self._check(data, trained)
        weights = dict(spec.module.named_parameters())
        self.parameters = sum(weight.numel() for weight in weights.values())
        self.bytes = sum(
            one.numel() * spec.stored_dtypes.get(name, one.dtype).itemsize for name, one in weights.items()
        )

    def cut_for(self, layout: Layout) -> FrozenLayout:
        """A dense model has no experts to spread."""
        degrees = layout.degrees if self._spec.mixture else replace(layout.degrees, expert=1)
        layout = replace(layout, degrees=degrees, activation_checkpointing="none")
        with blaming(self._stated, self._key):
            try:
                cuts = partition_model(self._spec, self._experiment, self._analysis.cost_profile, self._example, layout)
            except ExperimentError as error:
                raise InputError(
                    f"it is laid out as the model is, and cannot be: {error.problems[0].message}"
                ) from None
        return FrozenLayout(self.parameters, *cuts, self._analysis.output_layer)

    def _check(self, data: DataSummary, trained: ModelAnalysis | None) -> None:
        loss, own = self._stated.loss, self._analysis.cost_profile.classes
        if (most := self._spec.description["max_length"]) and data.longest_sample > most:
            raise InputError(f"it reads at most {most:,} tokens. Lower data.seq_len to that.")
        needed = (
            trained.cost_profile.classes if trained and isinstance(loss, Distill) else max(own, data.vocab_size or 0)
        )
        if own != needed:
            raise InputError(f"it has {own:,} tokens, and the model {needed:,}. Name one with the same vocabulary.")
        if isinstance(loss, Distill) and not self._analysis.output_layer:
            raise InputError(
                "its logits do not come from a plain linear layer, so they cannot be made in chunks. Name another."
            )
        ours = read_tokenizer(Location(data.tokenizer)) if data.tokenizer else None
        theirs = Repository(str(loss.frozen_model), getattr(loss, "revision", None)).optional_json(FAST)
        if isinstance(ours, FastTokenizer) and theirs and isinstance(vocabulary := theirs["model"].get("vocab"), dict):
            for text, token in vocabulary.items():
                if ours.backend.token_to_id(text) not in (None, token):
                    raise InputError(
                        f"its tokenizer gives {text!r} another id than the data's. Name one with the same vocabulary."
                    )
