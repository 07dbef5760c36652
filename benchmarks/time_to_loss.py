"""Seconds from the command to its exit: `shakespeare-fast.yaml` beside nanoGPT's recipe as a plain loop."""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.measuring import interleaved, python

RECIPE = Path(__file__).parents[1] / "experiments" / "shakespeare-fast.yaml"


def raytrain_loss(text: Path) -> float:
    with tempfile.TemporaryDirectory() as storage:
        output = python("-m", "raytrain", "submit", RECIPE, f"data.path={text}", f"storage={storage}", "--json")
    return json.loads(output)["metrics"]["val/loss"]


def timed(name: str, train: Callable[[], float]) -> float:
    began = time.perf_counter()
    loss, seconds = train(), time.perf_counter() - began
    print(f"  {name}: validation loss {loss:.3f} after {seconds:.1f} s", flush=True)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="Tiny Shakespeare. experiments/shakespeare.yaml says where it is from.")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    contenders = {
        "raytrain": lambda: timed("raytrain", lambda: raytrain_loss(options.text)),
        "nanoGPT": lambda: timed("nanoGPT", lambda: float(python("-m", "benchmarks.peers.nanogpt", options.text))),
    }
    medians = interleaved(contenders, options.rounds, "s")
    print(f"  raytrain takes {medians['raytrain'] / medians['nanoGPT']:.2f} of the time")


if __name__ == "__main__":
    main()
