"""A plan compiled into a Ray Train `TorchTrainer`, and followed to its end."""

import ipaddress
import tempfile
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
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
from raytrain.launch.worker import RankFailure, run_rank
from raytrain.runs.folder import RunFolder

_POLL_EVERY_S = 0.25


def run_job(plan: Plan, run: RunFolder, handle: Send, local_scratch: Path | None) -> None:
    """Train on the connected cluster.

    Restarts are made here, since Ray's own would also repeat an error in the user's code `max_failures` times.
    """
    mailbox = ray.remote(num_cpus=0)(Mailbox).remote()
    # Ray checks that every worker sees its folder. On a cluster that proves the run's storage to be shared.
    ray_folder = Location(str(local_scratch)) / "train" if local_scratch else run.location / ".ray"
    restarts_left = plan.experiment.scaling.max_failures
    try:
        while error := _attempt(plan, run, mailbox, ray_folder, handle, private=local_scratch is not None):
            dead = _dead_ranks(error)
            if not dead or not restarts_left:
                raise _explain(error, run)
            restarts_left -= 1
            handle(Caution(f"The process of rank {listed(dead, 'and')} died. Restarting from the last checkpoint."))
            run.checkpoints.discard_unfinished()
    finally:
        ray.kill(mailbox)
        with suppress(OSError):
            ray_folder.remove()


def _attempt(
    plan: Plan, run: RunFolder, mailbox: Any, ray_folder: Location, handle: Send, private: bool
) -> TrainingFailedError | None:
    variables = devices.worker_environment(plan.workers.gpu, plan.workers.threads)
    variables["RAY_TRAIN_ENABLE_PRINT_PATCH"] = "0"  # the rank's log takes what is printed
    if private:
        variables["HOME"] = str(Path.home())  # the daemons have one of their own
    backend = devices.collective_backend(plan.workers.gpu)
    on_one_machine = ipaddress.ip_address(ray.util.get_node_ip_address()).is_loopback
    with tempfile.TemporaryDirectory(prefix="raytrain-") as folder:
        rendezvous = FileRendezvous(backend, folder) if on_one_machine else TorchConfig(backend)
        return _follow(_trainer(plan, run, mailbox, ray_folder, rendezvous, variables).fit, mailbox, handle)


def _trainer(
    plan: Plan, run: RunFolder, mailbox: Any, ray_folder: Location, rendezvous: Any, variables: dict[str, str]
) -> TorchTrainer:
    workers = plan.workers
    filesystem, path = ray_folder.arrow()

    def train_loop() -> None:  # a closure, since Ray would show a `train_loop_config`, secrets and all
        run_rank(plan, run, mailbox)

    return TorchTrainer(
        train_loop,
        torch_config=rendezvous,
        scaling_config=ScalingConfig(
            num_workers=plan.degrees.workers, use_gpu=workers.gpu, resources_per_worker=workers.resources
        ),
        run_config=RunConfig(
            name=f"raytrain-{uuid.uuid4().hex[:12]}",
            storage_path=path,
            storage_filesystem=filesystem,
            failure_config=FailureConfig(max_failures=0, controller_failure_limit=1, max_preemption_failures=0),
            worker_runtime_env={"env_vars": variables},
        ),
    )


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
