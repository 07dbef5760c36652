"""`TorchTrainer.fit` in a thread. On the main one it would take Ctrl-C for itself, and abort the workers."""

import sys
import threading
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any

import ray
from ray.train import TrainingFailedError
from ray.train.torch import TorchTrainer

_LONGEST_END_S = 10


@contextmanager
def fitting(trainer: TorchTrainer) -> Iterator[Future[TrainingFailedError | None]]:
    """The thread ends with the block: leaving Ray while a thread waits in `ray.get` can crash the process."""
    outcome: Future[TrainingFailedError | None] = Future()

    def fit() -> None:
        try:
            trainer.fit()
            outcome.set_result(None)
        except TrainingFailedError as error:
            outcome.set_result(error)
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=fit, name="fit", daemon=True)
    thread.start()
    try:
        yield outcome
    finally:
        deadline = time.monotonic() + _LONGEST_END_S
        while not outcome.done() and time.monotonic() < deadline:
            if controller := _controller_in(thread):
                with suppress(ray.exceptions.RayError):
                    ray.kill(controller)
            thread.join(0.2)


def _controller_in(thread: threading.Thread) -> Any:
    """Ray Train has no way to end a `fit` from outside, and keeps its controller in a local variable."""
    frame = sys._current_frames().get(thread.ident or 0)
    found = (caller.f_locals.get("controller") for caller, _ in (traceback.walk_stack(frame) if frame else ()))
    return next((handle for handle in found if isinstance(handle, ray.actor.ActorHandle)), None)
