"""How long a checkpoint of 124M parameters holds a step up, when written in the background and when not."""

import argparse
import json
import re
import statistics
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.measuring import WORKLOADS, interleaved, python


def stall_s(background: bool) -> float:
    """The mean over a run's saves of the slowest rank's wait. The last is left out: nothing goes on beside it."""
    with tempfile.TemporaryDirectory() as storage:
        settings = [f"storage={storage}", f"checkpoint.background={str(background).lower()}"]
        result = json.loads(python("-m", "raytrain", "submit", WORKLOADS / "gpt2.yaml", *settings, "--json"))
        logs = [log.read_text() for log in Path(result["path"], "logs").iterdir()]
    by_rank = [map(float, re.findall(r"held training up for ([\d.]+) s", log)[:-1]) for log in logs]
    stalls = [max(ranks) for ranks in zip(*by_rank, strict=True)]
    print(f"  background {background}: stalls of {stalls} s, steps of {result['mean_step_time_s']:.2f} s", flush=True)
    return statistics.mean(stalls)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    contenders = {"background": partial(stall_s, True), "blocking": partial(stall_s, False)}
    medians = interleaved(contenders, parser.parse_args().rounds, "s")
    print(f"  a background save stalls for {medians['background'] / medians['blocking']:.2f} of a blocking one's time")


if __name__ == "__main__":
    main()
