"""The fullest worker's peak memory under each two-way layout, as a share of a single worker's.

The peak is the process's own from its start. An idle worker's, that of one with a model of next to no size, is
subtracted from all.
"""

import json
import tempfile

from benchmarks.measuring import WORKLOADS, python

IDLE = ["model.layers=1", "model.heads=1", "model.hidden=8", "data.vocab_size=8"]
LAYOUTS = {
    "tensor 2": ["parallel.tensor=2"],
    "pipeline 2": ["parallel.pipeline=2"],
    "data 2, sharded": ["parallel.data=2", "parallel.shard=true"],
}


def peak_megabytes(*overrides: str) -> float:
    with tempfile.TemporaryDirectory() as storage:
        output = python(
            "-m", "raytrain", "submit", WORKLOADS / "medium.yaml", f"storage={storage}", *overrides, "--json"
        )
    return json.loads(output)["metrics"]["perf/peak_memory_bytes"] / 1e6


def main() -> None:
    idle = peak_megabytes(*IDLE, "scaling.num_workers=1")
    single = peak_megabytes("scaling.num_workers=1") - idle
    print(f"{'idle worker':16} {idle:7,.0f} MB\n{'single worker':16} {single:7,.0f} MB more", flush=True)
    for name, overrides in LAYOUTS.items():
        peak = peak_megabytes(*overrides, "scaling.num_workers=2") - idle
        print(f"{name:16} {peak:7,.0f} MB more, {peak / single:.2f} of the single worker's", flush=True)


if __name__ == "__main__":
    main()
