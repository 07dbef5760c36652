"""The speed of `parallel: auto` beside that of the best layout that a sweep finds, on two workers, uncompiled."""

import json
import sys
import tempfile

from benchmarks.measuring import WORKLOADS, python

MEASURED_STEPS = {"small": 20, "wide": 6, "124m": 2}
LAYOUTS = [
    "auto",
    {"data": 2},
    {"data": 2, "shard": True},
    {"tensor": 2},
    {"tensor": 2, "sequence": True},
    {"pipeline": 2},
    {"pipeline": 2, "schedule": "zbv"},
]


def race(workload: str) -> None:
    steps = 1 + MEASURED_STEPS[workload]  # the last line of the record is the mean over all but the first
    sweep = {"metric": "perf/tokens_per_s", "parameters": {"parallel": {"grid": LAYOUTS}}}
    settings = [f"train.max_steps={steps}", f"logging.every={steps}", "performance.compile=false"]
    with tempfile.TemporaryDirectory() as storage:
        arguments = [WORKLOADS / f"{workload}.yaml", *settings, f"storage={storage}", "tracking.mlflow=false", "--json"]
        chosen = json.loads(python("-m", "raytrain", "plan", *arguments, "parallel=auto"))
        trials = json.loads(python("-m", "raytrain", "submit", *arguments, f"sweep={json.dumps(sweep)}"))["trials"]
    print(f"{workload}: auto is {chosen['parallel']}, at {chosen['tokens_per_step'] / chosen['step_time_s']:,.0f}")
    for trial in trials:
        share = trial["value"] / trials[0]["value"]
        print(f"  {trial['value']:8,.0f} tokens/s  {share:.2f}  {trial['parameters']['parallel']}", flush=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or MEASURED_STEPS:
        race(name)
