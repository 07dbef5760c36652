"""Taking a run back to before a loss spike.

Which batches are skipped follows from the spike alone. The steps from the checkpoint up to them are taken again as they
were, so the result does not depend on when checkpoints were taken.
"""

import math

from raytrain.config.plan import Plan
from raytrain.core.errors import RaytrainError
from raytrain.runs.folder import Rollback, RunFolder

_MOST_AT_ONE_STEP = 20


def roll_back(run: RunFolder, spike: int, loss: float, plan: Plan) -> Rollback:
    """The skip is noted last: if this is cut short, the run meets the same spike again."""
    earlier: list[Rollback] = run.info().get("rollbacks", [])
    lookback = plan.experiment.train.spike_lookback
    first = max(spike - lookback, plan.first_step, *(one["step"] for one in earlier if one["step"] <= spike))
    if sum(one["step"] == first for one in earlier) >= _MOST_AT_ONE_STEP:
        raise RaytrainError(
            f"The loss keeps spiking after step {first - 1:,}, in spite of {_MOST_AT_ONE_STEP} rollbacks. "
            "Lower optimizer.lr, or raise train.spike_lookback or train.spike_threshold."
        )
    steps = run.checkpoints.steps()
    run.update(checkpoint=max((step for step in steps if step < first), default=None), best_checkpoint=None)
    for step in reversed([step for step in steps if step >= first]):
        run.checkpoints.at(step).remove()
    rollback = Rollback(
        spike_step=spike, loss=loss if math.isfinite(loss) else None, step=first, skipped_batches=spike - first + 1
    )
    run.update(rollbacks=[*earlier, rollback])
    return rollback
