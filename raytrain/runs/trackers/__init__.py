"""Trackers mirror a run's record."""

from importlib.util import find_spec

from raytrain.config.schema.running import Tracking, Wandb
from raytrain.core.errors import InputError
from raytrain.runs.folder import RunFolder
from raytrain.runs.trackers.base import Tracker
from raytrain.runs.trackers.mlflow import MlflowTracker
from raytrain.runs.trackers.tensorboard import TensorBoardTracker
from raytrain.runs.trackers.wandb import WandbTracker


def check_installed(tracking: Tracking) -> None:
    for extra in ("wandb", "tensorboard"):
        if getattr(tracking, extra) and not find_spec(extra):
            raise InputError(f"{extra} is not installed. Run `pip install {extra}`, or set tracking.{extra} to false.")


def trackers_for(tracking: Tracking, run: RunFolder, *, patient: bool = False) -> list[Tracker]:
    """`patient` ones take as long as they need to finish."""
    trackers: list[Tracker] = []
    if tracking.mlflow:
        trackers.append(MlflowTracker(tracking.mlflow, run))
    if tracking.wandb:
        trackers.append(WandbTracker(Wandb() if tracking.wandb is True else tracking.wandb, run, patient=patient))
    if tracking.tensorboard:
        trackers.append(TensorBoardTracker(run))
    return trackers
