"""Seconds from the command to the end of its first step, without compilation, beside a bare `TorchTrainer`.

raytrain starts from empty storage each time, so its figure includes creating MLflow's database.
"""

import argparse
import subprocess
import sys
import tempfile
import time

from benchmarks.measuring import TIMEOUT_S, WORKLOADS, interleaved, python

ARGUMENTS = [
    str(WORKLOADS / "small.yaml"),
    "performance.compile=false",
    "performance.precision=fp32",
    "train.max_steps=3",
]


def raytrain_delay() -> float:
    with tempfile.TemporaryDirectory() as storage:
        start = time.time()
        command = [sys.executable, "-m", "raytrain", "submit", *ARGUMENTS, f"storage={storage}"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            delay = next(time.time() - start for line in process.stdout if line.startswith("step 1/"))
            process.communicate(timeout=TIMEOUT_S)
    return delay


def bare_delay() -> float:
    start = time.time()
    return float(python("-m", "benchmarks.peers.bare_trainer", *ARGUMENTS).split()[-1]) - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    print("first step")
    medians = interleaved(
        {"raytrain": raytrain_delay, "bare TorchTrainer": bare_delay}, parser.parse_args().rounds, "s"
    )
    print(f"  raytrain takes {medians['raytrain'] / medians['bare TorchTrainer']:.2f} of the time")


if __name__ == "__main__":
    main()
