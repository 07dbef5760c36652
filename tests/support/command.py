"""The real command, in a process of its own."""

import json
import subprocess
import sys
import time

import psutil

COMMAND = [sys.executable, "-m", "raytrain"]
TIMEOUT_S = 300


def raytrain_command(*arguments, status=0, **options):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=TIMEOUT_S, **options
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def submit(*arguments, **options):
    return json.loads(raytrain_command("submit", *arguments, "--json", **options).stdout)


def still_running(processes):
    """Those that have not ended after a fair wait. A zombie has ended: only its parent has yet to notice."""
    deadline = time.monotonic() + 20
    while (alive := list(filter(_is_alive, processes))) and time.monotonic() < deadline:
        time.sleep(0.2)
    return alive


def _is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
