"""What is launched, and what launches it."""

from collections.abc import Callable

from raytrain.config.plan import Plan
from raytrain.core.events import Send
from raytrain.runs.folder import RunFolder

Work = Callable[[Plan, RunFolder, Send], object]
"""What every rank calls, once the process group stands."""

Launch = Callable[[Work, Plan, RunFolder, Send], None]
"""Runs the work on the plan's workers, and hands rank 0's events to the last argument."""
