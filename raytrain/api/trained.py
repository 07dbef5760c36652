"""The Python API for a trained model: evaluation, generation and export. Only a layout needs a cluster.

`run` is a name, `name/number` or a path, and a sweep stands for its best trial.
`checkpoint` is `latest`, `best` or a step.
`base` is where a LoRA run's pretrained model is now, if it has moved.
Overrides of `parallel` or `scaling` spread the model over workers.
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from raytrain.core.errors import InputError
from raytrain.core.quiet import environment, quiet_environment
from raytrain.core.text import listed
from raytrain.data.tokenizing import Means, Progress
from raytrain.inference import evaluation, generation
from raytrain.inference.export import exporting
from raytrain.inference.generation import Prompt, write
from raytrain.inference.trained import TrainedModel
from raytrain.models.generation import Sampling
from raytrain.runs.folder import RunFolder
from raytrain.runs.lookup import locate_run, split_checkpoint
from raytrain.runs.trackers.mlflow_registry import Registry
from raytrain.storage.location import DEFAULT_STORAGE, Location

_USUAL_TEMPERATURE = 0.8
_LAYOUT = ("parallel", "scaling")


def evaluate(
    run: str,
    *overrides: str,
    data: str | Sequence[str] = (),
    checkpoint: str | int | None = None,
    base: str | None = None,
    storage: str = DEFAULT_STORAGE,
    progress: Progress = Means.progress,
) -> dict[str, Any]:
    """Measure the run's validation data, or all of the files in `data`. The result has its `metrics`."""
    paths = [data] if isinstance(data, str) else data
    keys = _keys_of(overrides, ("data", "loss", "eval", "performance", *_LAYOUT))
    with environment(quiet_environment()):
        trained = TrainedModel.of(*_located(run, checkpoint, storage), evaluation.SECTIONS, overrides).on_base(base)
        measure: evaluation.Measure = evaluation.in_this_process
        if _has_layout(keys) or trained.experiment.data.needs_loss or not trained.experiment.loss.is_supervised:
            measure = partial(_on_workers().measure, in_process=not _has_layout(keys))
        return asdict(evaluation.evaluate(trained, paths, keys, Means(progress), measure))


def generate(
    run: str,
    prompt: str = "",
    *overrides: str,
    system: str | None = None,
    raw: bool = False,
    max_tokens: int = 200,
    temperature: float = _USUAL_TEMPERATURE,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int = 0,
    checkpoint: str | int | None = None,
    base: str | None = None,
    storage: str = DEFAULT_STORAGE,
) -> Iterator[str]:
    """The text that follows the prompt, or after `chat` data answers it, piece by piece."""
    sampling = Sampling(temperature, top_k, top_p, seed)
    answer = _on_workers().answer if _keys_of(overrides, _LAYOUT) else generation.in_this_process
    trained = TrainedModel.of(*_located(run, checkpoint, storage), overrides=overrides).on_base(base)
    return write(trained, Prompt(prompt, system, raw), sampling, max_tokens, answer)


def export(
    run: str,
    folder: str | os.PathLike[str],
    *,
    adapter: bool = False,
    dtype: exporting.Dtype = "fp32",
    overwrite: bool = False,
    register: str | None = None,
    checkpoint: str | int | None = None,
    base: str | None = None,
    storage: str = DEFAULT_STORAGE,
) -> dict[str, Any]:
    """Write the model as a Hugging Face folder, as a peft adapter, or as plain safetensors if it is your own."""
    if "://" in os.fspath(folder):
        raise InputError("An export goes to a folder on this machine. Copy it to the store from there.")
    with environment(quiet_environment()):
        trained, place = TrainedModel.of(*_located(run, checkpoint, storage)).on_base(base), Path(folder).absolute()
        registry = None if register is None else Registry(trained.run, register)
        exported = exporting.export(trained, place, adapter=adapter, dtype=dtype, overwrite=overwrite)
        uri = registry and registry.register([place / name for name in exported.files], exported.step)
    return asdict(exported) | {"path": str(place), "registered": uri}


def _keys_of(overrides: Sequence[str], sections: Sequence[str]) -> list[str]:
    keys = [override.partition("=")[0].strip() for override in overrides]
    for key in keys:
        if key.partition(".")[0] not in sections or key == "data.tokenizer":
            raise InputError(f"`{key}` cannot be changed here. Give overrides of {listed(sections)}.")
    return keys


def _has_layout(keys: Sequence[str]) -> bool:
    return any(key.partition(".")[0] in _LAYOUT for key in keys)


def _on_workers() -> ModuleType:
    from raytrain.launch import inference  # imports what starts Ray

    return inference


def _located(run: str, checkpoint: str | int | None, storage: str) -> tuple[RunFolder, str]:
    """`RUN@STEP` names a checkpoint here as it does for `--from`."""
    name, which = split_checkpoint(run, Location(storage), words=("latest", "best"))
    if which and checkpoint is not None:
        raise InputError(f"{run} names a checkpoint already. Leave one of the two out.")
    return locate_run(name, Location(storage)), which or str(checkpoint or "latest")
