"""A job's output and its outcome, from afar."""

import json
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from raytrain.config.resolving import locate
from raytrain.config.rules import Conflict
from raytrain.config.schema.experiment import Experiment
from raytrain.config.shipping import SHIPPED
from raytrain.core.errors import Mishap
from raytrain.launch.remote.bundle import EXPERIMENT_FILE
from raytrain.launch.remote.jobs_api import JobsApi, JobState, NoSuchJob, Unreachable
from raytrain.launch.remote.sending import NAME, STORAGE
from raytrain.runs.receipts import Receipt

BEGIN, END = "raytrain: begin", "raytrain: outcome "
"""Ray keeps a job's stdout and stderr as one text, after lines of its own."""
_POLL_EVERY_S, _BYTES_A_SECOND, _OUTAGE_S = 0.5, 200_000, 60
_LINES_OF_A_CRASH = 15


@dataclass(frozen=True)
class Outcome:
    exit_status: int
    document: dict[str, Any] = field(default_factory=dict)
    """What the command's `--json` would hold."""
    error: str | None = None


class RemoteJob:
    def __init__(self, api: JobsApi, receipt: Receipt) -> None:
        self._api, self.receipt = api, receipt
        self._shown = 0
        self._end: tuple[JobState, str] | None = None

    def state(self) -> JobState:
        return self._api.state(self.receipt.job)

    def stop(self) -> None:
        """Ray sends the driver SIGTERM, so it finishes its step and saves."""
        self._api.stop(self.receipt.job)

    def lines(self, *, follow: bool) -> Iterator[str]:
        """Those that have not been given yet."""
        last_answer = time.monotonic()
        while True:
            try:
                state, output = self._look()
                is_last_look, last_answer = state.has_ended or not follow, time.monotonic()
            except Unreachable as error:
                if not follow or time.monotonic() - last_answer > _OUTAGE_S:
                    raise Mishap(f"{error}\nThe job may well go on. `raytrain logs -f` follows it again.") from None
                is_last_look, output = False, ""
            for line in _own_lines(output)[self._shown :]:
                self._shown += 1
                yield line
            if is_last_look:
                return
            time.sleep(_POLL_EVERY_S + len(output) / _BYTES_A_SECOND)  # each answer has all of the output

    def outcome(self) -> Outcome:
        """Once it has ended."""
        state, output = self._look()
        if told := [line for line in output.split("\n") if line.startswith(END)]:
            return Outcome(**json.loads(told[-1].removeprefix(END)))
        if state.status == "STOPPED":
            return Outcome(143)
        if BEGIN in output:
            cause = state.message.partition(", last available logs")[0]
            return Outcome(1, error=f"The job ended without a word. Ray says: {cause}\nSubmit it again to resume.")
        report = "\n".join(state.message.strip().splitlines()[-_LINES_OF_A_CRASH:])
        mend = "Each node needs raytrain's dependencies, and must be able to install those of remote.pip."
        return Outcome(1, error=f"The job could not start. {mend} Ray says:\n{report}")

    def _look(self) -> tuple[JobState, str]:
        """The state comes first, so that the output of a job which has ended is whole. That is fetched only once."""
        state, output = self._end or (self.state(), self._api.output(self.receipt.job))
        self._end = (state, output) if state.has_ended else None
        return state, output


def latest_job(api: JobsApi, named: str) -> RemoteJob:
    """By an experiment's name, or by the job's id."""
    ours = [state for state in api.states() if NAME in state.metadata and named in (state.metadata[NAME], state.id)]
    if not ours:
        raise NoSuchJob(f"The cluster at {api.address} has no job of {named}. Give an experiment's name or a job's id.")
    state = max(ours, key=lambda state: (not state.has_ended, state.began))
    return RemoteJob(api, Receipt(state.metadata[NAME], api.address, state.id, state.metadata[STORAGE]))


def in_senders_terms(text: str, experiment: Experiment) -> str:
    """With the files and lines that the user knows, in place of those in the bundle."""

    def where_written(match: re.Match[str]) -> str:
        (problem,) = locate([Conflict((match[1],), "")], experiment.source.tree)
        return f"{problem.origin}: " if problem.origin else ""

    text = re.sub(rf"^{re.escape(EXPERIMENT_FILE)}:\d+: (?=([\w.]+):)", where_written, text, flags=re.M)
    return experiment.redact(re.sub(rf"""/[^\s"']*/{SHIPPED}(?=/)""", "", text))


def _own_lines(output: str) -> list[str]:
    whole = output.partition(f"{BEGIN}\n")[2].split("\n")[:-1]
    return [line for line in whole if not line.startswith(END)]
