"""A plan compiled into a Ray Train `TorchTrainer`, and followed to its end."""

import ipaddress
import tempfile
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.train import FailureConfig, RunConfig, ScalingConfig, TrainingFailedError, WorkerGroupError
from ray.train.torch import TorchConfig, TorchTrainer

from raytrain.config.plan import Plan
from raytrain.core import devices
from raytrain.core.errors import InputError, RaytrainError
from raytrain.core.events import Caution, Send
from raytrain.core.storage import Location
from raytrain.core.text import listed
from raytrain.launch.mailbox import Mailbox
from raytrain.launch.rendezvous import FileRendezvous
from raytrain.launch.work import Work
from raytrain.launch.worker import RankFailure, run_rank
from raytrain.runs.folder import RunFolder

_POLL_EVERY_S = 0.5


@dataclass(frozen=True)
class _Job:
    work: Work
    plan: Plan
    run: RunFolder
    mailbox: Any
    ray_folder: Location
    is_private: bool

    def attempt(self, handle: Send) -> TrainingFailedError | None:
        backend, timeout_s = self.plan.workers.backend, self.plan.experiment.parallel.timeout_s
        on_one_machine = ipaddress.ip_address(ray.util.get_node_ip_address()).is_loopback
        with tempfile.TemporaryDirectory(prefix="raytrain-") as folder:
            group = (
                FileRendezvous(backend, folder, timeout_s)
                if on_one_machine
                else TorchConfig(backend, timeout_s=timeout_s)
            )
            return _follow(self._trainer(group).fit, self.mailbox, handle)

    def _trainer(self, process_group: Any) -> TorchTrainer:
        workers = self.plan.workers
        variables = devices.worker_environment(workers.gpu, workers.threads, workers.memory_is_tight)
        variables["RAY_TRAIN_ENABLE_PRINT_PATCH"] = "0"  # the rank's log takes what is printed
        if self.is_private:
            variables["HOME"] = str(Path.home())  # the daemons have one of their own
        filesystem, path = self.ray_folder.arrow()

        def train_loop() -> None:  # a closure, since Ray would show a `train_loop_config`, secrets and all
            run_rank(self.work, self.plan, self.run, self.mailbox)

        return TorchTrainer(
            train_loop,
            torch_config=process_group,
            scaling_config=ScalingConfig(
                num_workers=self.plan.degrees.workers, use_gpu=workers.gpu, resources_per_worker=workers.resources
            ),
            run_config=RunConfig(
                name=f"raytrain-{uuid.uuid4().hex[:12]}",
                storage_path=path,
                storage_filesystem=filesystem,
                failure_config=FailureConfig(max_failures=0, controller_failure_limit=1, max_preemption_failures=0),
                worker_runtime_env={"env_vars": variables},
            ),
        )


def run_job(work: Work, plan: Plan, run: RunFolder, handle: Send, *, local_scratch: Path | None) -> None:
    """Run the work on the connected cluster.

    Restarts are made here, since Ray's own would also repeat an error in the user's code `max_failures` times.
    """
    # Ray checks that every worker sees its folder. On a cluster that proves the run's storage to be shared.
    ray_folder = Location(str(local_scratch)) / "train" if local_scratch else run.location / ".ray"
    job = _Job(work, plan, run, ray.remote(num_cpus=0)(Mailbox).remote(), ray_folder, local_scratch is not None)
    restarts_left = plan.experiment.scaling.max_failures
    try:
        while error := job.attempt(handle):
            dead = _dead_ranks(error)
            if not dead or not restarts_left:
                raise _explain(error, run)
            restarts_left -= 1
            handle(Caution(f"The process of rank {listed(dead, 'and')} died. Restarting from the last checkpoint."))
            run.checkpoints.discard_unfinished()
    finally:
        ray.kill(job.mailbox)
        with suppress(OSError):
            ray_folder.remove()


def _follow(fit: Callable[[], object], mailbox: Any, handle: Send) -> TrainingFailedError | None:
    """Hand on the workers' events until `fit` ends. It runs in a thread, so that signals stay this one's affair."""
    outcome: Future[TrainingFailedError | None] = Future()

    def run_fit() -> None:
        try:
            fit()
            outcome.set_result(None)
        except TrainingFailedError as error:
            outcome.set_result(error)
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run_fit, name="fit", daemon=True).start()
    try:
        while True:
            has_ended = wait([outcome], _POLL_EVERY_S).done
            for event in ray.get(mailbox.collect.remote()):
                handle(event)
            if has_ended:
                return outcome.result()
    except ray.exceptions.RayError as error:
        raise RaytrainError(f"The Ray cluster failed: {error}\nSubmit the same file again to resume.") from None


def _failures(error: TrainingFailedError) -> dict[int, Exception]:
    return error.worker_failures if isinstance(error, WorkerGroupError) else {}


def _dead_ranks(error: TrainingFailedError) -> list[int]:
    """The ranks that ended without an exception of their own. What the others raised then is only a consequence."""
    return sorted(rank for rank, failure in _failures(error).items() if not isinstance(failure, RankFailure))


def _explain(error: TrainingFailedError, run: RunFolder) -> RaytrainError:
    if dead := _dead_ranks(error):
        return RaytrainError(
            f"The process of rank {listed(dead, 'and')} died, and scaling.max_failures allows no more restarts. It may "
            f"have run out of memory or crashed: see {run.log(dead[0])}. Submit the same file again to resume."
        )
    if raised := [failure for failure in _failures(error).values() if isinstance(failure, RankFailure)]:
        first = min(raised, key=lambda failure: failure.when)
        return (InputError if first.exit_status == InputError.exit_status else RaytrainError)(first.message)
    return RaytrainError(f"The workers could not be started. {error}")
