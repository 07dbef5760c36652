"""A declarative distributed trainer: the layout changes the speed, never the result."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raytrain.api.clusters import doctor
    from raytrain.api.trained import evaluate, export, generate, load_model, predict
    from raytrain.api.training import plan, submit, trainable, verify
    from raytrain.config.loader import load
    from raytrain.config.problems import ExperimentError
    from raytrain.config.schema.experiment import Experiment
    from raytrain.core.errors import InputError, RaytrainError
    from raytrain.launch.outcomes import RunFailed
    from raytrain.runs.folder import Result
    from raytrain.runs.sweeps.trials import SweepResult, Trial

__all__ = [
    "Experiment",
    "ExperimentError",
    "InputError",
    "RaytrainError",
    "Result",
    "RunFailed",
    "SweepResult",
    "Trial",
    "doctor",
    "evaluate",
    "export",
    "generate",
    "load",
    "load_model",
    "plan",
    "predict",
    "submit",
    "trainable",
    "verify",
]

# Each is imported on first use, since every Ray process that touches raytrain runs this file.
_HOMES = {
    "Experiment": "config.schema.experiment",
    "ExperimentError": "config.problems",
    "InputError": "core.errors",
    "RaytrainError": "core.errors",
    "Result": "runs.folder",
    "RunFailed": "launch.outcomes",
    "SweepResult": "runs.sweeps.trials",
    "Trial": "runs.sweeps.trials",
    "doctor": "api.clusters",
    "evaluate": "api.trained",
    "export": "api.trained",
    "generate": "api.trained",
    "load": "config.loader",
    "load_model": "api.trained",
    "plan": "api.training",
    "predict": "api.trained",
    "submit": "api.training",
    "trainable": "api.training",
    "verify": "api.training",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'raytrain' has no attribute {name!r}")
    return getattr(importlib.import_module(f"raytrain.{_HOMES[name]}"), name)
