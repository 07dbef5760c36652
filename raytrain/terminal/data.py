"""Data on its way to the model: its preparation's progress, and its preview."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.text import Text

from raytrain.core.text import counted
from raytrain.terminal.output import Output, aligned, printable

if TYPE_CHECKING:
    from raytrain.data.preview import Preview

_LINE_EVERY_S = 10
_WIDEST_BAR, _LABELS_SHOWN = 40, 20


@contextmanager
def progress(output: Output, task: str, total: int) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal, and anywhere else a line now and then."""
    columns = TextColumn(task, markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    if output.console.is_interactive:
        with Progress(*columns, console=output.console, transient=True, redirect_stdout=False) as bar:
            own = bar.add_task(task, total=total)
            yield lambda amount: bar.advance(own, amount)
        return
    done, due_at = 0, time.monotonic() + _LINE_EVERY_S

    def advance(amount: int) -> None:
        nonlocal done, due_at
        done += amount
        if time.monotonic() > due_at:
            due_at = time.monotonic() + _LINE_EVERY_S
            output.line(f"{task}: {min(done / max(total, 1), 1):.0%}")

    yield advance


def show_counts(counts: dict[str, Any], is_chat: bool, output: Output) -> None:
    if counts["tokens"]:
        trained = f", {counts['trained_tokens']:,} of them trained on" * is_chat
        rows = counted(counts["documents"], "conversation" if is_chat else "document")
        if counts["vocab_size"]:
            output.labelled("Tokens", f"{counts['tokens']:,} in {rows}{trained}; vocabulary {counts['vocab_size']:,}")
        if names := counts["labels"]:
            output.labelled("Labels", ", ".join(names[:_LABELS_SHOWN]) + ", ..." * (len(names) > _LABELS_SHOWN))
        lost = f"{counts['cut']:,} cut short, {counts['dropped']:,} dropped for want of an answer, " * is_chat
        unlearned = f"{counts['unlearned']:,} marked as not to be learned, " * bool(counts["unlearned"])
        output.labelled("Rows", f"{lost}{unlearned}{counts['skipped']:,} skipped as bad")
        for kind, named in [
            ("cut", [f"{place}: cut short." for place in counts["cut_rows"]]),
            ("dropped", [f"{place}: no answer begins within data.seq_len." for place in counts["dropped_rows"]]),
            ("skipped", counts["faults"]),
        ]:
            unlisted = counts[kind] - len(named)
            for line in [*named, *[f"and {unlisted:,} more"] * bool(unlisted)]:
                output.labelled("", line)
    training = "a stream" if counts["train_samples"] is None else f"{counts['train_samples']:,}"
    output.labelled("Samples", f"{training} for training and {counts['val_samples']:,} for validation")


def show_preview(preview: "Preview", output: Output) -> None:
    output.line("What is trained on stands «between these marks».")
    for number, spans in enumerate(preview.samples, start=1):
        output.line(f"\nSample {number}", style="bold")
        marked = (
            (f"«{printable(span.text)}»", "green") if span.trained else (printable(span.text), "dim") for span in spans
        )
        output.console.print(Text.assemble(*marked))
    output.line()
    most = max((one.count for one in preview.lengths), default=0)
    rows = [
        [f"{one.shortest:,}-{one.longest:,}", f"{one.count:,}", "#" * -(-one.count * _WIDEST_BAR // most)]
        for one in preview.lengths
    ]
    for line in aligned([["Tokens", "Count", ""], *rows]) if rows else ():
        output.line(line)
