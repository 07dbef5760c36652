"""Samples per second and peak memory of DPO and GRPO: raytrain beside TRL, each in one process with all the cores."""

import argparse
import json
import random
import sys
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path

from benchmarks.fine_tuning import WARM_UP_STEPS, WORDS
from benchmarks.measuring import WORKLOADS, interleaved, python
from raytrain.tensors import devices

ROWS = 64


def write_rows(file: Path, method: str) -> None:
    """Log-normal lengths: at the median a prompt has 60 words, and an answer 50."""
    chance = random.Random(0)

    def turn(role: str, median: int) -> list[dict[str, str]]:
        words = min(round(median * chance.lognormvariate(0, 0.6)) + 1, 4 * median)
        return [{"role": role, "content": " ".join(chance.choices(WORDS, k=words))}]

    answers = ("chosen", "rejected") if method == "dpo" else ()
    rows = ({"prompt": turn("user", 60)} | {name: turn("assistant", 50) for name in answers} for _ in range(ROWS))
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def raytrain(arguments: list[str]) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as storage:
        result = json.loads(python("-m", "raytrain", "submit", *arguments, f"storage={storage}", "--debug", "--json"))
        lines = map(json.loads, Path(result["path"], "metrics.jsonl").read_text().splitlines())
    rates = [line["perf/samples_per_s"] for line in lines if line["step"] > WARM_UP_STEPS]
    return len(rates) / sum(1 / rate for rate in rates), result["metrics"]["perf/peak_memory_bytes"]


def trl(mode: str, arguments: list[str]) -> tuple[float, float]:
    return json.loads(python("-m", "benchmarks.peers.post_trainer", mode, WARM_UP_STEPS, *arguments).splitlines()[-1])


def compare(method: str, overrides: list[str], rounds: int) -> None:
    precision = "bf16" if devices.describe_hardware(devices.count_gpus() > 0).fast_bf16 else "fp32"
    peaks = defaultdict[str, float](float)
    with tempfile.TemporaryDirectory() as folder:
        write_rows(rows := Path(folder, "rows.jsonl"), method)
        arguments = [str(WORKLOADS / f"{method}.yaml"), f"data.path={rows}", f"performance.precision={precision}"]
        trainers = {"raytrain": raytrain} | {
            f"TRL, {mode}": partial(trl, mode) for mode in ("defaults", "no-checkpointing")
        }

        def measure(name: str) -> float:
            rate, peak = trainers[name]([*arguments, *overrides])
            peaks[name] = max(peaks[name], peak)
            return rate

        print(f"{method}, in {precision}")
        rates = interleaved({name: partial(measure, name) for name in trainers}, rounds, "samples/s")
    for name, rate in rates.items():
        print(f"  {name:24} peak {peaks[name] / 1e6:,.0f} MB; raytrain is {rates['raytrain'] / rate:.2f} times as fast")
    sys.stdout.flush()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="key=value, for both trainers")
    parser.add_argument("--only", choices=["dpo", "grpo"])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for method in [options.only] if options.only else ["dpo", "grpo"]:
        compare(method, options.overrides, options.rounds)


if __name__ == "__main__":
    main()
