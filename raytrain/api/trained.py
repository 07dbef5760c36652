"""The Python API for a trained model: evaluation, generation and export. Only a layout needs a cluster.

`run` is a name, `name/number`, a path or what `submit` gave, and a sweep stands for its best trial.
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

import torch

from raytrain.core.errors import InputError
from raytrain.core.quiet import environment, quiet_environment
from raytrain.core.text import listed
from raytrain.data.tokenizing import Means, Progress
from raytrain.inference import evaluation, generation, prediction
from raytrain.inference.export import exporting
from raytrain.inference.export.pyfunc import write_pyfunc
from raytrain.inference.generation import Prompt, write
from raytrain.inference.lm_eval import benchmark
from raytrain.inference.trained import TrainedModel
from raytrain.launch.view import View
from raytrain.models.generation import Sampling
from raytrain.runs.folder import Result, RunFolder
from raytrain.runs.lookup import locate_run, name_of_run, split_checkpoint
from raytrain.runs.sync import add_scores
from raytrain.runs.trackers.mlflow_registry import Registry
from raytrain.storage.location import DEFAULT_STORAGE, Location

_USUAL_TEMPERATURE = 0.8
_LAYOUT = ("parallel", "scaling")
Files = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
Run = str | os.PathLike[str] | Result


def evaluate(
    run: Run,
    *overrides: str,
    data: Files = (),
    tasks: str | Sequence[str] = (),
    limit: int | None = None,
    num_fewshot: int | None = None,
    checkpoint: str | int | None = None,
    base: str | None = None,
    storage: str = DEFAULT_STORAGE,
    progress: Progress = Means.progress,
) -> dict[str, Any]:
    """Measure the run's validation data, or all of the files in `data`. The result has its `metrics`.

    With `tasks` it runs those of lm-evaluation-harness instead, and records their scores with the run.
    """
    paths = _as_paths(data)
    if tasks:
        if paths or overrides:
            raise InputError("--tasks bring their own data. Leave out --data and the overrides.")
        trained = TrainedModel.of(*_located(run, checkpoint, storage)).on_base(base)
        return _benchmark(trained, [tasks] if isinstance(tasks, str) else tasks, limit, num_fewshot)
    if limit or num_fewshot is not None:
        raise InputError("--limit and --num-fewshot are for --tasks. Otherwise eval.max_samples=N limits the data.")
    keys = _keys_of(overrides, ("data", "loss", "eval", "performance", *_LAYOUT))
    with environment(quiet_environment()):
        trained = TrainedModel.of(*_located(run, checkpoint, storage), evaluation.SECTIONS, overrides).on_base(base)
        measure: evaluation.Measure = evaluation.in_this_process
        if _has_layout(keys) or trained.experiment.data.needs_loss or not trained.experiment.loss.is_supervised:
            measure = partial(_on_workers().measure, in_process=not _has_layout(keys))
        return asdict(evaluation.evaluate(trained, paths, keys, Means(progress), measure))


def predict(
    run: Run,
    data: Files,
    output: str | os.PathLike[str],
    *overrides: str,
    batch_size: int = 32,
    max_tokens: int = 64,
    on: prediction.Place = "auto",
    checkpoint: str | int | None = None,
    base: str | None = None,
    storage: str = DEFAULT_STORAGE,
    view: View | None = None,
) -> dict[str, Any]:
    """Write each row of `data` to `output`, with a `prediction` column. The result has the number of `rows`."""
    from raytrain.launch.preparation import means_to_prepare

    if "://" in os.fspath(output):
        raise InputError("Predictions go to a file on this machine. Copy it to the store from there.")
    _keys_of(overrides, ("data",))
    with environment(quiet_environment()), means_to_prepare(view or View()) as means:
        trained = TrainedModel.of(*_located(run, checkpoint, storage), ("data",), overrides).on_base(base)
        work = prediction.Predict(trained, batch_size, max_tokens)
        return prediction.predict(work, _as_paths(data), Path(output).expanduser().absolute(), on, means)


def load_model(
    run: Run,
    *,
    device: str | torch.device = "cpu",
    checkpoint: str | int | None = None,
    base: str | None = None,
    storage: str = DEFAULT_STORAGE,
) -> torch.nn.Module:
    """The trained module, whole and in evaluation mode."""
    with environment(quiet_environment()):
        return TrainedModel.of(*_located(run, checkpoint, storage)).on_base(base).load(torch.device(device)).module


def generate(
    run: Run,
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
    run: Run,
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
        uri = registry and registry.register(
            place, exported.files, exported.step, partial(write_pyfunc, trained, place)
        )
    return asdict(exported) | {"path": str(place), "registered": uri}


def _benchmark(trained: TrainedModel, tasks: Sequence[str], limit: int | None, shots: int | None) -> dict[str, Any]:
    names, step = [name.strip() for some in tasks for name in some.split(",") if name.strip()], trained.checkpoint.step
    with environment(quiet_environment()):
        scores = benchmark(trained, names, limit=limit, shots=shots)
        warnings = add_scores(trained.run, step, scores)
    return {"run": str(trained.run), "step": step, "tasks": names, "metrics": scores, "warnings": warnings}


def _as_paths(files: Files) -> list[str]:
    return [os.fspath(file) for file in ([files] if isinstance(files, str | os.PathLike) else files)]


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


def _located(run: Run, checkpoint: str | int | None, storage: str) -> tuple[RunFolder, str]:
    """`RUN@STEP` names a checkpoint here as it does for `--from`."""
    run = name_of_run(run)
    name, which = split_checkpoint(run, Location(storage), words=("latest", "best"))
    if which and checkpoint is not None:
        raise InputError(f"{run} names a checkpoint already. Leave one of the two out.")
    return locate_run(name, Location(storage)), which or str(checkpoint or "latest")
