"""One attempt: a plan compiled into a Ray Train `TorchTrainer`, and followed to its end.

Ray's own restarts are off. They would repeat an error in the user's code, and could not plan anew for other workers.
"""

import ipaddress
import tempfile
import uuid
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import ray
from ray.train import FailureConfig, RunConfig, ScalingConfig, TrainingFailedError, WorkerGroupError
from ray.train.torch import TorchConfig, TorchTrainer
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raytrain.config.plan import Plan
from raytrain.core import devices
from raytrain.core.errors import Mishap, RaytrainError
from raytrain.core.events import Link
from raytrain.core.storage import Location
from raytrain.launch import failures
from raytrain.launch.fitting import fitting
from raytrain.launch.mailbox import Mailbox, Stall
from raytrain.launch.rendezvous import FileRendezvous
from raytrain.launch.work import Work
from raytrain.launch.worker import run_rank, unshared_storage
from raytrain.runs.folder import RunFolder

_POLL_EVERY_S, _POLL_FOR_VERDICTS_EVERY_S = 0.25, 0.05


class Job:
    def __init__(self, work: Work, plan: Plan, run: RunFolder, *, local_scratch: Path | None) -> None:
        self._work, self._plan, self._run = work, plan, run
        self._name = f"raytrain-{uuid.uuid4().hex[:12]}"
        self._local_scratch = local_scratch
        self._shared = run.location / ".ray"

    def run(self, link: Link) -> None:
        with ExitStack() as stack:
            stack.callback(self._remove_shared)
            (self._shared / f"{self._name}.marker").write(b"")
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="raytrain-", dir=self._local_scratch))
            # On the driver's node, the one that the run cannot outlive anyway. Workers end when their mailbox does.
            here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
            mailbox = ray.remote(num_cpus=0, scheduling_strategy=here)(Mailbox).remote()
            stack.callback(ray.kill, mailbox)
            try:
                self._follow(stack.enter_context(fitting(self._trainer(mailbox, folder))), mailbox, link)
            except ray.exceptions.RayError as error:
                raise Mishap(f"The Ray cluster failed: {error}\nSubmit the same file again to resume.") from None

    def _follow(self, outcome: Future[TrainingFailedError | None], mailbox: Any, link: Link) -> None:
        period = _POLL_FOR_VERDICTS_EVERY_S if self._plan.judged_by else _POLL_EVERY_S
        while True:
            has_ended = wait([outcome], period).done
            events, stalls = ray.get(mailbox.collect.remote(link.wants_stop()))
            for event in events:
                link.send(event)
            if has_ended:
                if error := outcome.result():
                    raise self._explain(error, stalls)
                return
            if failures.is_overdue(stalls, self._plan):
                raise failures.stuck(stalls, self._plan)

    def _trainer(self, mailbox: Any, folder: str) -> TorchTrainer:
        work, plan, run, marker = self._work, self._plan, self._run, self._shared / f"{self._name}.marker"
        workers, timeout_s = plan.workers, plan.experiment.parallel.timeout_s
        variables = devices.worker_environment(workers.gpu, workers.threads, workers.memory_is_tight)
        variables["RAY_TRAIN_ENABLE_PRINT_PATCH"] = "0"  # the rank's log takes what is printed
        variables |= plan.experiment.remote.values()
        if self._local_scratch:
            variables["HOME"] = str(Path.home())  # the daemons have one of their own
        filesystem, path = (Location(folder) if self._local_scratch else self._shared).arrow()
        on_one_machine = ipaddress.ip_address(ray.util.get_node_ip_address()).is_loopback

        def train_loop() -> None:  # a closure, since Ray would show a `train_loop_config`, secrets and all
            run_rank(work, plan, run, mailbox, marker)

        return TorchTrainer(
            train_loop,
            torch_config=(
                FileRendezvous(workers.backend, folder, timeout_s)
                if on_one_machine
                else TorchConfig(workers.backend, timeout_s=timeout_s)
            ),
            scaling_config=ScalingConfig(
                num_workers=plan.degrees.workers, use_gpu=workers.gpu, resources_per_worker=workers.resources
            ),
            run_config=RunConfig(
                name=self._name,
                storage_path=path,
                storage_filesystem=filesystem,
                failure_config=FailureConfig(max_failures=0, controller_failure_limit=0, max_preemption_failures=0),
                worker_runtime_env={"env_vars": variables},
            ),
        )

    def _explain(self, error: TrainingFailedError, stalls: dict[int, Stall]) -> RaytrainError:
        if isinstance(error, WorkerGroupError):
            return failures.explain(error.worker_failures, stalls, self._plan)
        if "Unable to set up cluster storage" in str(error):
            return unshared_storage(self._run)
        return failures.explain_start(str(error), self._plan)

    def _remove_shared(self) -> None:
        with suppress(OSError):
            self._shared.remove()
