"""Evaluating and generating on a layout's workers, for a model that one process cannot hold."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from raytrain.config.layout import degrees
from raytrain.config.plan import DataSummary, Plan
from raytrain.config.schema.data import SyntheticData
from raytrain.config.schema.experiment import Experiment
from raytrain.core.events import DriverLink, Event, Generated, Metrics
from raytrain.core.usercode import working_in
from raytrain.data.prepare import prepare_data, with_sizes
from raytrain.data.samples import SampleSource
from raytrain.data.tokenizing import Means
from raytrain.inference import on_ranks
from raytrain.inference.evaluation import precision_of
from raytrain.inference.generation import Request
from raytrain.inference.trained import TrainedModel
from raytrain.launch.cluster import open_cluster
from raytrain.launch.debug import on_one_rank
from raytrain.launch.preparation import quietly
from raytrain.launch.scratch import scratch_storage
from raytrain.launch.work import Work
from raytrain.planner.planning import Planner
from raytrain.planner.resources import Resources
from raytrain.runs.folder import RunFolder

_PLANNED_LENGTH = 64


def measure(
    trained: TrainedModel,
    experiment: Experiment,
    source: SampleSource,
    data: DataSummary,
    _means: Means,
    *,
    in_process: bool = False,
) -> dict[str, float]:
    experiment = on_one_rank(experiment) if in_process else experiment
    data = with_sizes(experiment, data, source)
    data = replace(data, longest_sample=trained.description.get("longest_sample", data.longest_sample))
    performance = experiment.performance.model_copy(update={"precision": precision_of(trained, experiment)})
    work = partial(on_ranks.measure, replace(trained, tokenizer=None))
    events = _launch(
        work, trained, experiment.model_copy(update={"performance": performance}), data, in_process=in_process
    )
    return next(event.values for event in events if isinstance(event, Metrics))


def answer(trained: TrainedModel, request: Request) -> Iterator[int]:
    """The layout is planned for random tokens, in place of the run's data."""
    experiment = trained.experiment
    tokens = SyntheticData(vocab_size=request.vocab_size, seq_len=min(request.max_length, _PLANNED_LENGTH))
    batch = degrees(experiment.parallel, experiment.scaling.stated_count).workers * 64
    train = experiment.train.model_copy(update={"global_batch_size": batch})
    parallel = experiment.parallel.model_copy(update={"micro_batch_size": 1})
    performance = experiment.performance.model_copy(update={"precision": "fp32", "tf32": False})
    sections = {"data": tokens, "train": train, "parallel": parallel, "performance": performance}
    experiment = experiment.model_copy(update=sections)
    work = partial(on_ranks.answer, replace(trained, tokenizer=None), request)
    events = _launch(work, trained, experiment, prepare_data(experiment))
    return (event.token for event in events if isinstance(event, Generated))


def plan_for(trained: TrainedModel, experiment: Experiment, data: DataSummary, resources: Resources) -> Plan:
    """That of one training step, so whatever layout can train the model can run it."""
    train = experiment.train.model_copy(
        update={"max_steps": 1, "epochs": None, "max_tokens": None, "early_stopping": None, "ema": None}
    )
    performance = experiment.performance.model_copy(update={"compile": False, "cuda_graphs": False, "offload": False})
    sections = {"model": trained.built_in or experiment.model, "train": train, "performance": performance}
    experiment = experiment.model_copy(update=sections)
    with working_in(experiment.working_dir):
        plan = Planner(experiment, data, resources, outline=trained.outline(experiment)).plan()
    return replace(plan, description=plan.description | trained.description)


def _launch(
    work: Work, trained: TrainedModel, experiment: Experiment, data: DataSummary, *, in_process: bool = False
) -> list[Event]:
    events: list[Event] = []
    with quietly(experiment), scratch_storage(experiment) as storage, open_cluster(in_process=in_process) as cluster:
        plan = plan_for(trained, experiment, data, cluster.resources)
        cluster.launch(work, plan, RunFolder(storage, "inference", 1), DriverLink(events.append))
    return events
