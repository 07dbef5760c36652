"""Each pipeline rank's share of a model, and how it runs that."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from raytrain.config.layout import Degrees, Layout, rank_of_stage
from raytrain.config.schema.experiment import Experiment
from raytrain.config.schema.running import ActivationCheckpointing, Schedule
from raytrain.planner.estimates.cost_profile import Cost, CostProfile
from raytrain.planner.estimates.machine import Machine


@dataclass(frozen=True)
class Share:
    blocks: Cost
    outer: Cost
    """The layers outside of the blocks."""
    experts: Cost
    """The weights of the blocks that the expert axis shares out."""
    largest_block: Cost
    block_count: int
    embedding: float
    """The trained weights of the first part, if it has that. Their gradient comes last, all at once."""
    head: float | None
    """Those of the last."""
    shared: Cost
    """Weights that it uses for both, or shares with another stage."""
    received: float
    """Bytes of a sample's activations that its stages get from other workers."""
    sent: float

    @property
    def weights(self) -> float:
        return self.blocks.weights + self.outer.weights

    def stored(self, field: str, degrees: Degrees) -> float:
        """What a worker keeps between steps of this field of the costs. A weight that stages share is not sharded."""
        blocks, outer, experts = (getattr(cost, field) for cost in (self.blocks, self.outer, self.experts))
        whole = getattr(self.shared, field) if degrees.pipeline > 1 else 0
        return whole + (blocks + outer - experts - whole) / degrees.shard + experts / degrees.expert_shard

    @property
    def tied(self) -> float:
        return self.shared.trained

    @property
    def trained(self) -> float:
        return self.blocks.trained + self.outer.trained

    def kept_by_blocks(self, checkpointing: ActivationCheckpointing, *, is_compiled: bool) -> float:
        """Bytes of a sample's activations."""
        blocks = self.blocks
        if checkpointing == "none":
            return blocks.kept_compiled if is_compiled else blocks.kept
        return blocks.entering + blocks.results * (checkpointing == "selective")


@dataclass(frozen=True)
class Case:
    """One way to run an experiment."""

    experiment: Experiment
    machine: Machine
    layout: Layout
    number_bytes: int
    """In the arithmetic."""
    rows: float
    classes: float
    """A worker's logits of one microbatch are rows x classes."""
    is_compiled: bool
    is_fused: bool
    is_replayed: bool
    has_balance_loss: bool

    @property
    def samples(self) -> float:
        """A worker's part of a microbatch."""
        return self.layout.micro_batch_size / self.layout.degrees.context

    @property
    def microbatches(self) -> int:
        return self.layout.microbatches(self.experiment.train.global_batch_size)

    @property
    def has_statistics_pass(self) -> bool:
        looks_across_samples = self.has_balance_loss or self.experiment.task == "embedding"
        return looks_across_samples and (self.microbatches > 1 or self.layout.degrees.pipeline > 1)

    @property
    def casts_weights(self) -> bool:
        """Whether each pass makes 16-bit copies of them. FSDP gathers them in the type of the arithmetic."""
        return self.layout.degrees.shard == 1


def shares_of(
    cost_profile: CostProfile,
    costs: Sequence[Cost],
    tied: Cost,
    starts: Sequence[int],
    workers: int,
    schedule: Schedule,
    expert: int,
) -> list[Share]:
    """`costs` are those of the cost profile's parts, and `starts` the parts with which the stages begin."""
    owners = [rank_of_stage(stage, workers, schedule) for stage in range(len(starts))]
    stages = list(pairwise([*starts, len(costs)]))
    crossing = [
        cost_profile.parts[start].on(1, False).entering if stage and owners[stage - 1] != owners[stage] else 0
        for stage, start in enumerate(starts)
    ]
    shares = []
    for rank in range(workers):
        own = [stage for stage, owner in enumerate(owners) if owner == rank]
        places = [place for stage in own for place in range(*stages[stage])]
        blocks = [costs[place] for place in places if cost_profile.parts[place].is_block]
        outer = [costs[place] for place in places if not cost_profile.parts[place].is_block]
        is_first, is_last = owners[0] == rank, owners[-1] == rank
        shares.append(
            Share(
                blocks=Cost.total(blocks),
                outer=Cost.total(outer + [tied] * (is_last and not is_first)),
                experts=Cost.total(
                    (cost_profile.parts[place].costs["experts"] for place in places), [1 / expert] * len(places)
                ),
                largest_block=max(blocks, key=lambda block: block.kept + block.weights, default=Cost()),
                block_count=len(blocks),
                embedding=costs[0].trained * is_first,
                head=costs[-1].trained + tied.trained if is_last else None,
                shared=tied if is_first or is_last else Cost(),
                received=sum(crossing[stage] for stage in own),
                sent=sum(crossing[stage + 1] for stage in own if stage + 1 < len(starts)),
            )
        )
    return shares
