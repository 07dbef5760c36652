"""Tokens per second of `raytrain submit` beside a plain torchrun loop, after ten steps of warming up."""

import argparse
import json
import statistics
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.measuring import WORKLOADS, interleaved, python
from benchmarks.plain_loop import WARM_UP_STEPS


def raytrain_rate(workload: Path) -> float:
    with tempfile.TemporaryDirectory() as storage:
        result = json.loads(python("-m", "raytrain", "submit", workload, f"storage={storage}", "--json"))
        lines = map(json.loads, Path(result["path"], "metrics.jsonl").read_text().splitlines())
        return statistics.harmonic_mean(line["perf/tokens_per_s"] for line in lines if line["step"] > WARM_UP_STEPS)


def plain_rate(workload: Path) -> float:
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    return float(python(*torchrun, "-m", "benchmarks.plain_loop", workload))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["small", "wide"])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for name in options.workloads:
        print(name)
        workload = WORKLOADS / f"{name}.yaml"
        contenders = {"raytrain": partial(raytrain_rate, workload), "plain loop": partial(plain_rate, workload)}
        medians = interleaved(contenders, options.rounds, "tokens/s")
        print(f"  raytrain is {medians['raytrain'] / medians['plain loop']:.2f} times as fast")


if __name__ == "__main__":
    main()
