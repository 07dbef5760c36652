"""What is launched."""

from collections.abc import Callable

from raytrain.config.plan import Plan
from raytrain.core.events import Link
from raytrain.runs.folder import RunFolder

Work = Callable[[Plan, RunFolder, Link], object]
"""What every rank calls, once the process group stands."""
