"""Trackers mirror a run's record."""

from raytrain.config.plan import Plan
from raytrain.runs.folder import RunFolder
from raytrain.runs.trackers.mirror import Tracker
from raytrain.runs.trackers.mlflow import MlflowTracker


def trackers_for(plan: Plan, run: RunFolder) -> list[Tracker]:
    mlflow = plan.experiment.tracking.mlflow
    return [MlflowTracker(mlflow, plan, run)] if mlflow else []
