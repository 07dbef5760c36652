"""A run as it goes: one live bar on a terminal, plain lines anywhere else."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta

from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

from raytrain.config.plan import Plan
from raytrain.core.events import Profiled
from raytrain.core.text import counted
from raytrain.runs.folder import RunFolder
from raytrain.terminal.messages import MessageView
from raytrain.terminal.output import Output, printable
from raytrain.terminal.summary import plan_rows

_PROMPT_SHOWN = 160


class TerminalView(MessageView):
    def __init__(self, output: Output, *, live: bool) -> None:
        super().__init__(output)
        self._steps = 0
        self._step_time_s: float | None = None
        self._bar = Progress(
            BarColumn(bar_width=None),
            TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True)),
            console=output.console,
            expand=True,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
            disable=not (live and output.console.is_interactive),
        )
        self._task = self._bar.add_task("", total=None)

    def close(self) -> None:
        if not self._bar.disable:
            with suppress(OSError):  # the terminal has been closed
                self._bar.stop()

    def uploading(self, items: Sequence[str]) -> None:
        for place, item in enumerate(items):
            self._output.labelled("" if place else "Sending", item)

    def relayed(self, line: str) -> None:
        """The job has no terminal, so it prints as lines what belongs in the bar."""
        if (step := re.fullmatch(r"step ((\d+)/(\d+)  loss .*)", line)) and not self._bar.disable:
            self._bar.start()
            self._bar.update(self._task, completed=int(step[2]), total=int(step[3]), description=printable(step[1]))
        else:
            self._output.line(line)

    def planned(self, plan: Plan) -> None:
        self._steps = plan.steps
        for label, text in plan_rows(plan):
            self._output.labelled(label, text)
        for warning in plan.warnings:
            self.warn(warning)
        self._bar.start()
        self._show(f"starting {counted(plan.degrees.workers, 'worker')}")

    def started(self, run: RunFolder, step: int) -> None:
        self._output.labelled("Run", f"{run}, resuming after step {step:,}" if step else str(run))
        self._bar.update(self._task, total=self._steps, completed=step, description=f"step {step + 1} is under way")
        self._step_time_s = None

    def metrics(self, step: int, values: dict[str, float]) -> None:
        if "perf/step_time_s" in values:
            self._bar.update(self._task, completed=step)
            self._show(self._progress(step, values))
        if "val/loss" in values:
            measured = "  ".join(f"{name} {value:.4f}" for name, value in values.items() if name.startswith("val/"))
            self._output.line(f"step {step}/{self._steps}  {measured}")

    def generated(self, rows: Sequence[Sequence[str]]) -> None:
        for prompt, completion in rows:
            start = "..." * (len(prompt) > _PROMPT_SHOWN)
            self._output.labelled("Prompt", start + " ".join(prompt[-_PROMPT_SHOWN:].split()))
            self._output.labelled("Writes", " ".join(completion.split()))

    def profiled(self, run: RunFolder, profile: Profiled) -> None:
        trace = run.profile_file(profile.rank, profile.steps, "json.gz")
        self._output.labelled(
            "Profile", f"rank {profile.rank}, steps {profile.steps[0]} to {profile.steps[-1]}: {trace}"
        )
        self._output.line("\n".join(profile.table()))

    def _progress(self, step: int, values: dict[str, float]) -> str:
        unit, short = ("tokens", "tok") if "perf/tokens_per_s" in values else ("samples", "samples")
        parts = [
            f"{'step ' if self._bar.disable else ''}{step}/{self._steps}",
            f"loss {values['train/loss']:.4f}",
            *([f"reward {values['train/reward']:.3f}"] if "train/reward" in values else []),
            f"lr {values['train/lr']:.1e}",
            f"grad {values['train/grad_norm']:.2f}",
            f"{values[f'perf/{unit}_per_s']:,.0f} {short}/s",
            f"mfu {values['perf/mfu']:.0%}",
        ]
        # The first report's time is mostly warming up and compiling.
        if self._step_time_s is None:
            self._step_time_s = 0.0
        else:
            latest = values["perf/step_time_s"]
            self._step_time_s = 0.7 * (self._step_time_s or latest) + 0.3 * latest
            parts.append(f"{timedelta(seconds=round(self._step_time_s * (self._steps - step)))} left")
        return "  ".join(parts)

    def _show(self, text: str) -> None:
        if self._bar.disable:
            self._output.line(text)
        else:
            self._bar.update(self._task, description=text)
