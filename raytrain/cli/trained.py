"""Commands on a run's model."""

import sys
from functools import partial
from typing import Annotated, Literal

import typer

import raytrain
from raytrain.cli.reporting import Json, reporting
from raytrain.cli.runs import Run, Storage
from raytrain.core.text import counted
from raytrain.storage.location import DEFAULT_STORAGE
from raytrain.terminal.data import progress
from raytrain.terminal.messages import MessageView
from raytrain.terminal.output import Output, aligned

Base = Annotated[str | None, typer.Option(metavar="ID|DIR", help="A LoRA run's pretrained model, if it has moved.")]
Checkpoint = Annotated[str | None, typer.Option(metavar="latest|best|STEP", help="Default: the latest.")]
_KINDS = {"hugging_face": "a Hugging Face model", "adapter": "a peft adapter", "safetensors": "plain safetensors"}


def evaluate(
    run: Run,
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="key=value", help="Of data, loss, eval, performance, parallel or scaling."),
    ] = None,
    data: Annotated[list[str] | None, typer.Option(metavar="PATH", help="Other files, to be measured whole.")] = None,
    tasks: Annotated[
        list[str] | None, typer.Option(metavar="NAME,FILE", help="Run these of lm-evaluation-harness instead.")
    ] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Examples of each task, at most.")] = None,
    num_fewshot: Annotated[int | None, typer.Option(min=0, help="Default: each task's own.")] = None,
    checkpoint: Checkpoint = None,
    base: Base = None,
    storage: Storage = DEFAULT_STORAGE,
    as_json: Json = False,
) -> None:
    """Measure a checkpoint on the run's validation data, on other data, or on benchmarks.

    Example: raytrain eval finetune --checkpoint best --data test.jsonl
    """
    with reporting(as_json) as emit:
        output = Output(sys.stdout)
        result = raytrain.evaluate(
            run,
            *overrides or [],
            data=data or [],
            tasks=tasks or [],
            limit=limit,
            num_fewshot=num_fewshot,
            checkpoint=checkpoint,
            base=base,
            storage=storage,
            progress=partial(progress, output),
        )
        for text in result["warnings"]:
            output.warning(text)
        measured = ", ".join(result["tasks"]) if tasks else counted(result["samples"], "sample")
        output.line(f"{result['run']} at step {result['step']:,}, on {measured}:")
        for line in aligned([[name, f"{value:.4f}"] for name, value in result["metrics"].items()]):
            output.line(f"  {line}")
        emit(result)


def predict(
    run: Run,
    data: Annotated[list[str], typer.Option(metavar="PATH", help="Tables, or a folder of images.")],
    output: Annotated[str, typer.Option(metavar="FILE", help="Ends in .csv, .tsv, .jsonl, .json or .parquet.")],
    overrides: Annotated[list[str] | None, typer.Argument(metavar="key=value", help="Of data.")] = None,
    batch_size: Annotated[int, typer.Option(min=1, help="Rows in one pass.")] = 32,
    max_tokens: Annotated[int, typer.Option(min=1, max=10**6, help="How many a language model writes at most.")] = 64,
    on: Annotated[Literal["auto", "driver", "cluster"], typer.Option(help="`auto`: Ray Data from 32 MB on.")] = "auto",
    checkpoint: Checkpoint = None,
    base: Base = None,
    storage: Storage = DEFAULT_STORAGE,
    as_json: Json = False,
) -> None:
    """Write each row of some data with the model's prediction.

    Example: raytrain predict reviews --checkpoint best --data new.csv --output labelled.csv
    """
    with reporting(as_json) as emit:
        terminal = Output(sys.stdout)
        result = raytrain.predict(
            run,
            data,
            output,
            *overrides or [],
            batch_size=batch_size,
            max_tokens=max_tokens,
            on=on,
            checkpoint=checkpoint,
            base=base,
            storage=storage,
            view=MessageView(terminal),
        )
        if result["skipped"]:
            terminal.warning(f"Skipped {counted(result['skipped'], 'bad row')}. The first is {result['faults'][0]}")
        terminal.line(
            f"{result['run']} at step {result['step']:,}: {counted(result['rows'], 'row')} in {result['path']}"
        )
        emit(result)


def generate(
    run: Run,
    overrides: Annotated[list[str] | None, typer.Argument(metavar="key=value", help="Of parallel or scaling.")] = None,
    prompt: Annotated[str, typer.Option(help="The text to continue, or after `chat` data the question.")] = "",
    system: Annotated[str | None, typer.Option(help="A system message before the question.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt without the chat template.")] = False,
    max_tokens: Annotated[int, typer.Option(min=1, max=10**9, help="How many to write at most.")] = 200,
    temperature: Annotated[float, typer.Option(help="0 takes the likeliest token.")] = 0.8,
    top_k: Annotated[int | None, typer.Option(help="Draw from only so many of the likeliest.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Draw from the likeliest that add up to this chance.")] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="Decides the draws.")] = 0,
    checkpoint: Checkpoint = None,
    base: Base = None,
    storage: Storage = DEFAULT_STORAGE,
    as_json: Json = False,
) -> None:
    """Print what a trained model writes, as it writes it.

    Example: raytrain generate shakespeare --prompt "ROMEO:" --top-k 40
    """
    with reporting(as_json, exact=("prompt", "text")) as emit:
        sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed, "max_tokens": max_tokens}
        where = {"checkpoint": checkpoint, "base": base, "storage": storage}
        output, pieces = Output(sys.stdout), []
        written = raytrain.generate(run, prompt, *overrides or [], system=system, raw=raw, **sampling, **where)  # type: ignore[arg-type]
        for piece in written:
            pieces.append(piece)
            if not output.passes_on(piece):
                break
        output.passes_on("\n")
        emit({"prompt": prompt, "text": "".join(pieces)})


def export(
    run: Run,
    folder: Annotated[str, typer.Argument(metavar="DIR", help="Where to write it.")],
    adapter: Annotated[bool, typer.Option("--adapter", help="Write LoRA's adapters alone, unmerged.")] = False,
    dtype: Annotated[Literal["fp32", "bf16", "fp16"], typer.Option(help="The weights' type.")] = "fp32",
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a model that DIR holds.")] = False,
    register: Annotated[str | None, typer.Option(metavar="NAME", help="Also add it to MLflow's registry.")] = None,
    checkpoint: Checkpoint = None,
    base: Base = None,
    storage: Storage = DEFAULT_STORAGE,
    as_json: Json = False,
) -> None:
    """Write a trained model as a Hugging Face folder, and check that it computes the same.

    Example: raytrain export finetune my-model --checkpoint best --dtype bf16
    """
    with reporting(as_json) as emit:
        result = raytrain.export(
            run,
            folder,
            adapter=adapter,
            dtype=dtype,
            overwrite=overwrite,
            register=register,
            checkpoint=checkpoint,
            base=base,
            storage=storage,
        )
        output, difference = Output(sys.stdout), result["largest_difference"]
        output.labelled(
            "Exported", f"{result['run']} at step {result['step']:,}, as {_KINDS[result['kind']]} in {dtype}"
        )
        if difference is None:
            output.labelled("Checked", "its tensors read back equal")
        else:
            output.labelled("Checked", f"its logits differ from the run's by {difference:.1e} at most")
        output.labelled("Folder", result["path"])
        if result["registered"]:
            output.labelled("MLflow", result["registered"])
        emit(result)
