"""Seconds and peak memory of a short run on a streamed corpus, and on one that is 300 times as large."""

import argparse
import json
import shutil
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.measuring import interleaved, python
from benchmarks.preparing import DOCUMENTS_IN_A_MEGABYTE, write_corpus

MEGABYTES, TIMES = 4, 300
RUN = ["data.stream=true", "model={layers: 1, hidden: 32}", "train.max_steps=5", "train.global_batch_size=4"]
RUN += ["eval.max_samples=4", "tracking.mlflow=false"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, peaks = parser.parse_args().rounds, {}

    def seconds(corpus: Path) -> float:
        with tempfile.TemporaryDirectory() as storage:
            began, settings = time.perf_counter(), [*RUN, f"data.path={corpus}", f"storage={storage}"]
            result = python("-m", "raytrain", "submit", corpus.with_name("experiment.yaml"), *settings, "--json")
            peaks[corpus.stem] = round(json.loads(result)["metrics"]["perf/peak_memory_bytes"] / 1e6)
            return time.perf_counter() - began

    with tempfile.TemporaryDirectory() as folder:
        write_corpus(Path(folder), MEGABYTES * DOCUMENTS_IN_A_MEGABYTE)
        small, large = Path(folder, "corpus.jsonl"), Path(folder, "large.jsonl")
        with large.open("wb") as whole:
            for _ in range(TIMES):
                with small.open("rb") as part:
                    shutil.copyfileobj(part, whole)
        interleaved({corpus.stem: partial(seconds, corpus) for corpus in (small, large)}, rounds, "s")
    print(f"  the worker's peak in MB: {peaks}")


if __name__ == "__main__":
    main()
