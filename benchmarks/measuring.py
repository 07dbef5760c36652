"""What the benchmarks share."""

import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

WORKLOADS = Path(__file__).parent / "workloads"
TIMEOUT_S = 1200


def python(*arguments: object) -> str:
    """Run Python to its end, and give what it printed."""
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=TIMEOUT_S)
    if done.returncode:
        sys.exit(f"{arguments} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def interleaved(contenders: dict[str, Callable[[], float]], rounds: int, unit: str) -> dict[str, float]:
    """Measure the contenders in turn, so that a slow spell of the machine hits all alike. Gives their medians."""
    results: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, measure in contenders.items():
            results[name].append(measure())
    for name, values in results.items():
        middle, least, most = (
            f"{x:,.{2 if x < 10 else 1}f}" for x in (statistics.median(values), min(values), max(values))
        )
        print(f"  {name:20} {middle:>10} {unit}  ({least} to {most})", flush=True)
    return {name: statistics.median(values) for name, values in results.items()}
