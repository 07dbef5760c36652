"""`raytrain prepare` on 100 MB and 1 GB of JSONL, beside the batch rate of its tokenizer alone.

The text is the standard library's source, over and over. What the command takes for one row is taken off its times.
"""

import argparse
import json
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path

import psutil

from benchmarks.measuring import TIMEOUT_S
from raytrain.core.hub import Repository
from raytrain.data.text.making import fetched
from raytrain.data.text.tokenizers import FastTokenizer

TOKENIZER = "distilbert/distilgpt2"
DOCUMENT, DOCUMENTS_IN_A_MEGABYTE = 4000, 250


def documents(count: int) -> islice:
    text = "".join(file.read_text() for file in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    return islice(cycle(text[start : start + DOCUMENT] for start in range(0, len(text) - DOCUMENT, DOCUMENT)), count)


def own_rate(megabytes: int = 40) -> float:
    backend = FastTokenizer(fetched(Repository(TOKENIZER), trust_remote_code=False)).backend
    texts, began = list(documents(megabytes * DOCUMENTS_IN_A_MEGABYTE)), time.monotonic()
    for start in range(0, len(texts), 1000):
        backend.encode_batch_fast(texts[start : start + 1000], add_special_tokens=False)
    return megabytes / (time.monotonic() - began)


def prepare(folder: Path, *overrides: str) -> tuple[float, float, float]:
    """Its seconds, and the peak megabytes of the driver and of all its processes."""
    command = [sys.executable, "-m", "raytrain", "prepare", folder / "experiment.yaml", *overrides]
    began, driver_peak, whole_peak = time.monotonic(), 0, 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as driver:
        while driver.poll() is None and time.monotonic() - began < 3 * TIMEOUT_S:
            with suppress(psutil.Error):
                resident = [process.memory_info().rss for process in [driver, *driver.children(recursive=True)]]
                driver_peak, whole_peak = max(driver_peak, resident[0]), max(whole_peak, sum(resident))
            with suppress(psutil.TimeoutExpired):  # looking more often would take its share of the cores
                driver.wait(3)
        if driver.poll() != 0:
            driver.kill()
            sys.exit("raytrain prepare failed")
    return time.monotonic() - began, driver_peak / 1e6, whole_peak / 1e6


def write_corpus(folder: Path, count: int) -> None:
    with (folder / "corpus.jsonl").open("w") as file:
        file.writelines(json.dumps({"text": text}) + "\n" for text in documents(count))
    data = {"type": "text", "path": "corpus.jsonl", "tokenizer": TOKENIZER}
    (folder / "experiment.yaml").write_text(
        json.dumps({"model": {}, "data": data, "train": {"max_steps": 1}, "storage": "."})
    )
    time.sleep(3)  # the digest of a file that has only just been written is not remembered


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("megabytes", nargs="*", type=int, default=[100, 1000])
    parser.add_argument("--on", default="auto", choices=["auto", "driver", "cluster"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_corpus(Path(folder), 1)
        start_up = prepare(Path(folder))[0]
        print(f"  one row: {start_up:.1f} s")
        for size in options.megabytes:
            write_corpus(Path(folder), size * DOCUMENTS_IN_A_MEGABYTE)
            before = own_rate()
            seconds, driver, whole = prepare(Path(folder), f"data.prepare_on={options.on}")
            rate, alone = size / (seconds - start_up), (before + own_rate()) / 2
            print(f"  {size:,} MB: {seconds:.0f} s, {rate:.2f} MB/s, which is {rate / alone:.2f} of {alone:.2f}")
            print(f"    peak: driver {driver:,.0f} MB, all {whole:,.0f} MB")
            print(f"    from the cache: {prepare(Path(folder))[0]:.1f} s")


if __name__ == "__main__":
    main()
