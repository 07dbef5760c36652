"""From an experiment's `loss` section to its objective."""

from raytrain.config.plan import Plan
from raytrain.config.schema.loss import Distill, Dpo, Grpo, Ipo, Kto, Orpo, Reward, Simpo
from raytrain.engine.objectives.objective import Objective
from raytrain.engine.post_training.distillation import Distillation
from raytrain.engine.post_training.embeddings import Embeddings
from raytrain.engine.post_training.grpo import GroupRelative
from raytrain.engine.post_training.preferences import OddsRatio, Preferences, RewardModel, Unpaired
from raytrain.parallel.model import ParallelModel


def objective_for(plan: Plan, model: ParallelModel, *, gathers: bool) -> Objective:
    """`gathers` says that the user's loss has been found to compare samples."""
    match plan.experiment.loss:
        case Dpo() | Ipo() | Simpo():
            return Preferences(plan, model)
        case Orpo():
            return OddsRatio(plan, model)
        case Kto():
            return Unpaired(plan, model)
        case Reward():
            return RewardModel.of_parallel_model(plan, model)
        case Distill():
            return Distillation(plan, model)
        case Grpo():
            return GroupRelative(plan, model)
    if plan.experiment.task == "embedding":
        return Embeddings.of_parallel_model(plan, model, gathers=True)
    return Objective.of_parallel_model(plan, model, gathers=gathers)
