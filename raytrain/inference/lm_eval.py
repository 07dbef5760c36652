"""Scores of a checkpoint under lm-evaluation-harness."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from raytrain.core.errors import InputError, RaytrainError
from raytrain.core.hub import import_extra, raise_if_download_failed
from raytrain.core.text import did_you_mean, first_line
from raytrain.inference.predictors import predictor_of, settings_of
from raytrain.inference.trained import TrainedModel

_BATCH_SIZE = 8


def benchmark(trained: TrainedModel, tasks: Sequence[str], *, limit: int | None, shots: int | None) -> dict[str, float]:
    """A task is one of the harness's names, or the YAML file or folder of some of the user's own.

    A score's name says any `limit` and `shots`, since it does not compare with one that was taken otherwise.
    """
    if not (settings := settings_of(trained)) or settings.task not in ("causal", "seq2seq"):
        raise InputError(f"--tasks is for language models with a tokenizer, and {trained.run} is none. Leave it out.")
    harness = import_extra("lm_eval", "--tasks")
    import_extra("datasets", "--tasks").config.HF_UPDATE_DOWNLOAD_COUNTS = False
    import_extra("peft", "--tasks")  # as raytrain imports it, before the harness does
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    from lm_eval.models.huggingface import HFLM

    manager, names = _found(tasks)
    predictor = predictor_of(trained)
    tokenizer = predictor.tokenizer
    if tokenizer.eos_token is None:  # under `byte` and `char` a line end separates documents
        tokenizer = type(tokenizer)(tokenizer_object=tokenizer.backend_tokenizer, eos_token=tokenizer.tokenize("\n")[0])
    try:
        model = HFLM(
            predictor.model, settings.task, tokenizer=tokenizer, batch_size=_BATCH_SIZE, max_length=settings.max_length
        )
        results = harness.simple_evaluate(
            model, tasks=names, task_manager=manager, limit=limit, num_fewshot=shots, log_samples=False
        )["results"]
    except Exception as error:  # a task is a program
        raise_if_download_failed(error, "A task's dataset")
        raise RaytrainError(f"lm-evaluation-harness failed: {first_line(error)}") from None
    manner = f"-{shots}-shot" * (shots is not None) + f"-first-{limit}" * bool(limit)
    return {
        f"lm_eval/{task}{manner}/{key.removesuffix(',none').replace(',', '/')}": float(value)
        for task, scores in results.items()
        for key, value in scores.items()
        if "," in key and isinstance(value, int | float)
    }


def _found(tasks: Sequence[str]) -> tuple[Any, list[str]]:
    from lm_eval.tasks import TaskManager

    own = [Path(task).absolute() for task in tasks if re.search(r"\.ya?ml$|/", task) or Path(task).is_dir()]
    for path in (path for path in own if not path.exists()):
        raise InputError(f"--tasks: there is no {path}. Check the path.")
    names = [task for task in tasks if Path(task).absolute() not in own]
    folders = [str(path if path.is_dir() else path.parent) for path in own]
    manager = TaskManager(include_path=folders or None, include_defaults=bool(names))
    for name in (name for name in names if name not in manager.all_tasks):
        hint = did_you_mean(name, manager.all_tasks) or " Name one of the harness's, or your own YAML file."
        raise InputError(f"--tasks: there is no task `{name[:80]}`.{hint}")
    for path in own:
        files = {name: Path(entry.yaml_path) for name, entry in manager.task_index.items() if entry.yaml_path}
        if not (defined := [name for name, file in files.items() if file.is_relative_to(path)]):
            raise InputError(f"--tasks: {path} defines no task. Give it a `task:` name.")
        names += defined
    return manager, names
