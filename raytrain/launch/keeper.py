"""The program that holds a private Ray cluster, and removes it when its standard input closes, as after `kill -9`.

It has a session of its own, and its processes have the signals that end a job blocked: what a terminal or a scheduler
sends to every process must reach the driver alone, which then saves. Arguments: the scratch folder, CPUs and GPUs.
"""

import logging
import os
import shutil
import signal
import sys
import threading
from contextlib import suppress

import psutil

_OBJECT_STORE_BYTES = 256 << 20  # only small messages pass through it


def _start_cluster(scratch: str, cpus: str, gpus: str) -> str:
    import ray

    ray.init(
        address="local",
        num_cpus=int(cpus),
        num_gpus=int(gpus),
        include_dashboard=False,
        object_store_memory=_OBJECT_STORE_BYTES,
        log_to_driver=False,
        logging_level=logging.CRITICAL,
        _temp_dir=scratch,
        _node_ip_address="127.0.0.1",
    )
    return ray.get_runtime_context().gcs_address


def _descendants() -> list[psutil.Process]:
    """An orphan has lost its place in the tree, but is still in this process's session."""
    family, found = set(psutil.Process().children(recursive=True)), []
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            is_ours = process in family or (
                os.getsid(process.pid) == os.getpid() and process.pid not in (0, os.getpid())
            )
            if is_ours and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def _remove_when_abandoned(scratch: str) -> None:
    sys.stdin.read()
    while processes := _descendants():
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP})
    remover = threading.Thread(target=_remove_when_abandoned, args=(sys.argv[1],))
    remover.start()
    try:
        answer = f"address {_start_cluster(*sys.argv[1:])}"
    except Exception as error:
        answer = f"error {' '.join(str(error).split())}"
    with suppress(OSError):
        print(answer, flush=True)
    remover.join()  # Ray's daemons end with the thread that started them
