"""`--from`: which checkpoint of another run a new one begins with."""

import re
from dataclasses import replace

from raytrain.config.plan import Start
from raytrain.config.schema.experiment import Experiment
from raytrain.config.schema.learning import StartFrom
from raytrain.core.errors import InputError
from raytrain.core.secrets import mask_credentials
from raytrain.core.storage import Location
from raytrain.core.text import listed
from raytrain.runs.checkpoints import Checkpoint
from raytrain.runs.folder import RunFolder
from raytrain.runs.identity import Identity, differences, has_same_data, optimizer_kind, starting_at
from raytrain.runs.lookup import locate_run, runs_named
from raytrain.runs.sweeps.trials import run_with_weights


def starting_from(experiment: Experiment, named: str | None, *, weights_only: bool) -> Experiment:
    """The experiment with `--from RUN[@STEP]` and `--weights-only` put in."""
    asked = experiment.start_from
    if named:
        run, step = match.groups() if (match := re.fullmatch(r"(.+)@([1-9][0-9]{0,14})", named)) else (named, None)
        asked = StartFrom(run=run, step=int(step) if step else None)
    elif named is not None or (weights_only and not asked):
        raise InputError("Name the run to start from, as in --from shakespeare/1 or --from shakespeare/1@500.")
    if asked and weights_only:
        asked = asked.model_copy(update={"weights_only": True})
    return experiment.model_copy(update={"start_from": asked})


def find_start(experiment: Experiment, identity: Identity, *, fresh: bool) -> Start | None:
    """The same command must find the same run again, though by now its words may name a later checkpoint, or none."""
    if not (asked := experiment.start_from):
        return None
    earlier, start = (None, None) if fresh else _earlier_run(experiment, asked, identity)
    if earlier and earlier.info()["status"] != "finished":
        return start
    try:
        source, checkpoint = _look_up(asked, Location(experiment.storage))
    except InputError:
        if earlier:
            return start
        raise
    if earlier and (source.sweep or source).location.uri == earlier.location.uri:
        return start

    kinds = optimizer_kind(source.info()["identity"]), optimizer_kind(identity)
    if not asked.weights_only and kinds[1] not in (kinds[0], None):
        raise InputError(f"{source} has the state of {kinds[0]}, which {kinds[1]} cannot use. Add --weights-only.")
    is_neighbour = source.storage.uri == Location(experiment.storage).uri and isinstance(
        (source.sweep or source).number, int
    )
    return Start(
        run=str(source) if is_neighbour else str(source.location),
        step=checkpoint.step,
        samples=checkpoint.state()["samples"],
        digest=checkpoint.manifest()["digest"],
        weights_only=asked.weights_only,
        asked_as=_spelling(asked),
    )


def start_cautions(experiment: Experiment, identity: Identity, start: Start | None) -> list[str]:
    if not start or identity.get("data.tokenizer") not in ("char", "bpe"):
        return []
    source = source_of(start, experiment)
    if has_same_data(source.info()["identity"], identity):
        return []
    mend = f"To keep that one, set data.tokenizer to {source.tokenizer}."
    return [f"A tokenizer fitted to this text may give other ids than that of {start.run}. {mend}"]


def source_of(start: Start, experiment: Experiment) -> RunFolder:
    assert experiment.start_from
    named = experiment.start_from.run if "***" in start.run else start.run  # only the user's words have credentials
    return run_with_weights(locate_run(_without_checkpoint(named)[0], Location(experiment.storage)))


def pinned(experiment: Experiment, start: Start | None) -> Experiment:
    """The experiment as it is stored: naming the very checkpoint."""
    if not start:
        return experiment
    exact = StartFrom(run=start.run, step=start.step, weights_only=start.weights_only)
    return experiment.model_copy(update={"start_from": exact})


def _earlier_run(
    experiment: Experiment, asked: StartFrom, identity: Identity
) -> tuple[RunFolder, Start] | tuple[None, None]:
    for run in reversed(runs_named(Location(experiment.storage), experiment.name)):
        info = run.info()
        start = Start(**info["start"]) if info.get("start") else None
        if start and _spelling(asked) in (start.asked_as, f"{start.run}@{start.step}"):
            wanted = starting_at(identity, replace(start, weights_only=asked.weights_only))
            if not differences(info["identity"], wanted, experiment):
                return run, start
    return None, None


def _look_up(asked: StartFrom, storage: Location) -> tuple[RunFolder, Checkpoint]:
    named, step_in_path = _without_checkpoint(asked.run)
    source = run_with_weights(locate_run(named, storage))
    steps = source.checkpoints.steps()
    if not steps:
        raise InputError(f"{source} has no checkpoint. Name another run.")
    step = asked.step or step_in_path or steps[-1]
    if step not in steps:
        raise InputError(f"{source} has no checkpoint of step {step}. Use {listed(f'{source}@{s}' for s in steps)}.")
    return source, source.checkpoints.at(step)


def _without_checkpoint(named: str) -> tuple[str, int | None]:
    match = re.fullmatch(r"(.+)/checkpoints/step-([0-9]{1,15})/?", named)
    return (match[1], int(match[2])) if match else (named, None)


def _spelling(asked: StartFrom) -> str:
    return mask_credentials(asked.run) + (f"@{asked.step}" if asked.step else "")
