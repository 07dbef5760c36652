"""A run's model at one of its checkpoints, whatever layout trained it."""

import json
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter

from raytrain.config.defaults import with_stored_defaults
from raytrain.config.loader import load_stored
from raytrain.config.schema.experiment import Experiment
from raytrain.config.schema.model import BuiltIn, HuggingFace, Lora, Model
from raytrain.core.errors import InputError, RaytrainError
from raytrain.core.hub import MissingFileError, Repository
from raytrain.core.text import first_line, listed
from raytrain.core.usercode import working_in
from raytrain.data.text.tokenizers import Tokenizer, read_tokenizer
from raytrain.engine.checkpoints.base_model import left_to_base
from raytrain.inference.restoring import check_output, check_whole_base, with_weights_of
from raytrain.models.build import build_model
from raytrain.runs.checkpoints import CheckpointFolder
from raytrain.runs.damage import check_model_files
from raytrain.runs.documents import DamagedError, read_document
from raytrain.runs.folder import RunFolder
from raytrain.runs.info import stored_defaults
from raytrain.runs.sweeps.trials import run_with_weights
from raytrain.tensors import devices
from raytrain.tensors.model_spec import ModelSpec

_FOR_THE_MODEL = ("name", "seed", "model", "working_dir")


@dataclass(frozen=True)
class TrainedModel:
    run: RunFolder
    checkpoint: CheckpointFolder
    experiment: Experiment
    """Only the sections that were asked for: the others may need files or variables that are gone."""
    description: dict[str, Any]
    tokenizer: Tokenizer | None

    @classmethod
    def of(
        cls, run: RunFolder, which: str, sections: Sequence[str] = (), overrides: Sequence[str] = ()
    ) -> "TrainedModel":
        """`which` is `latest`, `best` or a step."""
        run = run_with_weights(run)
        checkpoint = _checkpoint(run, which)
        if damage := checkpoint.damage():
            raise RaytrainError(f"{checkpoint.location} is damaged ({damage}). Name another with --checkpoint.")
        check_model_files(run)
        experiment = load_stored(
            run.experiment_text(), str(run.experiment_file), [*_FOR_THE_MODEL, *sections], overrides
        )
        experiment = with_stored_defaults(experiment, stored_defaults(run.info()))
        folder = experiment.working_dir if Path(experiment.working_dir).is_dir() else str(Path.cwd())
        experiment = experiment.model_copy(update={"storage": run.storage.uri, "working_dir": folder})
        return cls(run, checkpoint, experiment, read_document(run.model_file), _tokenizer(run))

    @property
    def built_in(self) -> BuiltIn | None:
        sizes = self.description.get("built_in")
        config: Any = sizes and TypeAdapter(Model).validate_python(sizes)
        return config

    @property
    def lora(self) -> Lora | None:
        """With what an adapter that it began with has settled."""
        return Lora(**stored) if (stored := self.description.get("lora")) else self.experiment.model.lora

    @property
    def longest_input(self) -> int:
        """In tokens: where training cut its texts."""
        return min(
            self.description.get("seq_len") or self.description["max_length"],
            getattr(self.tokenizer, "max_length", sys.maxsize),
        )

    def with_tokenizer(self) -> "TrainedModel":
        """For one that has travelled to another process without it."""
        return replace(self, tokenizer=self.tokenizer or _tokenizer(self.run))

    def on_base(self, base: str | None) -> "TrainedModel":
        """With the frozen weights read from this id or folder, as after the run's own has moved."""
        if base is None:
            return self
        if not left_to_base(self.checkpoint):
            raise InputError(f"{self.run} holds all of its weights, so it takes no --base. Leave it out.")
        place = (
            {"pretrained": str(Path(base).absolute()), "revision": None}
            if Path(base).is_dir()
            else {"pretrained": base}
        )
        model = self.experiment.model.model_copy(update=place)
        return replace(self, experiment=self.experiment.model_copy(update={"model": model}))

    def outline(self, experiment: Experiment | None = None) -> ModelSpec:
        """In evaluation mode, and on the meta device if it can be. The optimizer's state is never read.

        `experiment` has the data and the layout that it is for.
        """
        with self._model_section() as section, working_in(self.experiment.working_dir):
            experiment = (experiment or self.experiment).model_copy(update={"model": section})
            spec = build_model(
                experiment,
                self._vocab_size,
                grows=self.description.get("grows", False),
                head=self.description.get("head"),
            )
        spec.module.eval()
        return with_weights_of(spec, self.checkpoint)

    def load(self, device: torch.device | None = None) -> ModelSpec:
        """Checked against what the checkpoint has recorded."""
        device, spec = device or devices.current_device(devices.count_gpus() > 0), self.outline()
        check_whole_base(spec, self.checkpoint)
        check_output(spec.whole(device, compact=True), self.checkpoint.location)
        return spec

    def lazy(self) -> ModelSpec:
        """The same on the CPU, with matrices that are read whenever they are used."""
        check_whole_base(spec := self.outline(), self.checkpoint)
        check_output(spec.lazy(), self.checkpoint.location)
        return spec

    @property
    def _vocab_size(self) -> int | None:
        """A built-in model's. That of any other is in its configuration."""
        return self.built_in.vocab_size if self.built_in else None

    @contextmanager
    def _model_section(self) -> Iterator[Model]:
        """One that does not need the data, nor the pretrained model unless the checkpoint leaves weights to it."""
        model = self.experiment.model.model_copy(update={"lora": self.lora})
        if needs_base := bool(left_to_base(self.checkpoint)):
            _check_is_there(model, self.run)
        if self.built_in and not needs_base:
            yield self.built_in.model_copy(update={"lora": self.lora})
        elif isinstance(model, HuggingFace) and not model.trust_remote_code:
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "config.json").write_text(json.dumps(self.description["config"]))
                own = {"config": folder, "task": self.description["task"]}
                yield model.model_copy(update=own if needs_base else own | {"pretrained": None})
        else:
            yield (
                model.model_copy(update={"task": self.description["task"]}) if isinstance(model, HuggingFace) else model
            )


def _check_is_there(model: Any, run: RunFolder) -> None:
    try:
        Repository(model.pretrained, model.revision).config()
    except MissingFileError:
        raise InputError(
            f"{run} leaves its frozen weights to {model.pretrained}, which cannot be found. "
            "Restore it. If it has moved, --base names its place."
        ) from None


def _tokenizer(run: RunFolder) -> Tokenizer | None:
    try:
        return read_tokenizer(run.tokenizer)
    except OSError:
        raise
    except Exception as error:  # a run from before checksums; `tokenizers` raises no class of its own
        raise DamagedError(run.tokenizer, f"cannot be read ({first_line(error)})") from None


def _checkpoint(run: RunFolder, which: str) -> CheckpointFolder:
    if not (steps := run.expected_checkpoints()):
        raise InputError(f"{run} has no checkpoint yet. `raytrain status` shows where it stands.")
    known = {"latest": steps[-1], "best": run.best_checkpoint()} | {str(step): step for step in steps}
    if not (step := known.get(which)):
        why = " None was taken at an evaluation." * (which == "best")
        raise InputError(
            f"{run} has no checkpoint `{which[:40]}`.{why} Use {listed(name for name in known if known[name])}."
        )
    return run.checkpoints.at(step)
