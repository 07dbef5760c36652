"""A run's model at one of its checkpoints, whole and in this process, whatever layout trained it."""

import json
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter

from raytrain.config.loader import load_stored
from raytrain.config.schema.experiment import Experiment
from raytrain.config.schema.model import BuiltIn, HuggingFace, Model
from raytrain.core import devices
from raytrain.core.blueprint import Blueprint
from raytrain.core.errors import InputError, RaytrainError
from raytrain.core.module_tensors import ModuleTensors
from raytrain.core.piece import Piece
from raytrain.core.text import listed
from raytrain.core.usercode import working_in
from raytrain.data.text.tokenizers import Tokenizer, read_tokenizer
from raytrain.engine.checkpoints.contents import read_weights
from raytrain.models.build import build_model
from raytrain.runs.checkpoints import Checkpoint
from raytrain.runs.documents import read_document
from raytrain.runs.folder import RunFolder
from raytrain.runs.sweeps.trials import run_with_weights

_FOR_THE_MODEL = ("name", "seed", "model", "working_dir")


@dataclass(frozen=True)
class Trained:
    run: RunFolder
    checkpoint: Checkpoint
    experiment: Experiment
    """Only the sections that were asked for: the others may need files or variables that are gone."""
    description: dict[str, Any]
    tokenizer: Tokenizer | None

    @classmethod
    def of(cls, run: RunFolder, which: str, sections: Sequence[str] = (), overrides: Sequence[str] = ()) -> "Trained":
        """`which` is `latest`, `best` or a step."""
        run = run_with_weights(run)
        checkpoint = _checkpoint(run, which)
        if damage := checkpoint.damage():
            raise RaytrainError(f"{checkpoint.location} is damaged ({damage}). Name another with --checkpoint.")
        experiment = load_stored(
            run.experiment_text(), str(run.experiment_file), [*_FOR_THE_MODEL, *sections], overrides
        )
        folder = experiment.working_dir if Path(experiment.working_dir).is_dir() else str(Path.cwd())
        experiment = experiment.model_copy(update={"storage": run.storage.uri, "working_dir": folder})
        return cls(run, checkpoint, experiment, read_document(run.model_file), read_tokenizer(run.tokenizer))

    @property
    def built_in(self) -> BuiltIn | None:
        sizes = self.description.get("built_in")
        config: Any = sizes and TypeAdapter(Model).validate_python(sizes)
        return config

    def load(self, device: torch.device | None = None) -> Blueprint:
        """In evaluation mode. The optimizer's state is never read."""
        with tempfile.TemporaryDirectory() as folder, working_in(self.experiment.working_dir):
            blueprint = build_model(self.experiment.model_copy(update={"model": self._section(Path(folder))}), None)
        if blueprint.is_built_in:
            blueprint = replace(blueprint, initial_value=lambda _name, shape: torch.empty(shape))
        module = blueprint.whole(torch.device("cpu")).eval()
        tensors, stored = ModuleTensors(module), module.state_dict().keys()
        with torch.no_grad():
            read_weights(
                self.checkpoint.location, {name: Piece.all_of(tensors[name]) for name in tensors if name in stored}
            )
        module.to(device or devices.current_device(devices.count_gpus() > 0))
        return blueprint

    def _section(self, folder: Path) -> Model:
        """One that needs neither the data nor the pretrained model."""
        model = self.experiment.model
        if self.built_in:
            return self.built_in
        if isinstance(model, HuggingFace) and not model.trust_remote_code:
            (folder / "config.json").write_text(json.dumps(self.description["config"]))
            return model.model_copy(
                update={"pretrained": None, "config": str(folder), "task": self.description["task"]}
            )
        return model


def _checkpoint(run: RunFolder, which: str) -> Checkpoint:
    if not (steps := run.checkpoints.steps()):
        raise InputError(f"{run} has no checkpoint yet. `raytrain status` shows where it stands.")
    known = {"latest": steps[-1], "best": run.checkpoints.best()} | {str(step): step for step in steps}
    if not (step := known.get(which)):
        why = " None was taken at an evaluation." * (which == "best")
        raise InputError(
            f"{run} has no checkpoint `{which[:40]}`.{why} Use {listed(name for name in known if known[name])}."
        )
    return run.checkpoints.at(step)
