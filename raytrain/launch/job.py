"""One attempt: a plan compiled into a Ray Train `TorchTrainer`, and followed to its end.

Ray's own restarts are off. They would repeat an error in the user's code, and could not plan anew for other workers.
"""

import ipaddress
import re
import tempfile
import uuid
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import ray
from ray.train import FailureConfig, RunConfig, ScalingConfig, TrainingFailedError, WorkerGroupError
from ray.train.torch import TorchTrainer
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raytrain.config.plan import Plan
from raytrain.core.errors import RaytrainError, TransientError
from raytrain.core.events import DriverLink
from raytrain.core.secrets import adopt_secrets, known_secrets
from raytrain.launch import failures
from raytrain.launch.env_vars import literal_env_vars
from raytrain.launch.fitting import fitting
from raytrain.launch.mailbox import Mailbox, Stall
from raytrain.launch.ray_private import RESULT_FILE, lean_trainer, reporting_callback, with_last_checkpoint
from raytrain.launch.rendezvous import Rendezvous
from raytrain.launch.work import Work
from raytrain.launch.worker import run_rank
from raytrain.runs.folder import RunFolder
from raytrain.tensors import devices

_POLL_EVERY_S, _POLL_FOR_DECISIONS_EVERY_S = 0.25, 0.05


class TrainJob:
    def __init__(self, work: Work, plan: Plan, run: RunFolder, *, local_scratch: Path | None) -> None:
        self._work, self._plan, self._run = work, plan, run
        self._name = f"{re.sub(r'[^a-zA-Z0-9_]+', '-', str(run))[:60]}-{uuid.uuid4().hex[:12]}"
        self._local_scratch = local_scratch
        self._shared = run.location / ".ray"

    def run(self, link: DriverLink) -> None:
        with ExitStack() as stack:
            stack.callback(self._remove_shared)
            (self._shared / f"{self._name}.marker").write(b"")
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="raytrain-", dir=self._local_scratch))
            stack.callback(self._keep_rays_result, Path(folder, self._name))
            # On the driver's node, the one that the run cannot outlive anyway. Workers end when their mailbox does.
            here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
            mailbox = ray.remote(num_cpus=0, scheduling_strategy=here)(Mailbox).remote()
            stack.callback(ray.kill, mailbox)
            try:
                self._follow(stack.enter_context(fitting(self._trainer(mailbox, folder), mailbox)), mailbox, link)
            except ray.exceptions.RayError as error:
                raise TransientError(
                    f"The Ray cluster failed: {error}\nSubmit the same file again to resume."
                ) from None

    def _follow(self, outcome: Future[TrainingFailedError | None], mailbox: Any, link: DriverLink) -> None:
        period = _POLL_FOR_DECISIONS_EVERY_S if self._plan.scheduler_metric else _POLL_EVERY_S
        while True:
            has_ended = wait([outcome], period).done
            events, stalls = ray.get(mailbox.collect.remote(link.wants_stop()))
            for event in events:
                link.send(event)
            if has_ended:
                if error := outcome.result():
                    raise self._explain(error, ray.get(mailbox.failures.remote()), stalls)
                return
            if failures.is_overdue(stalls, self._plan):
                raise failures.stuck(stalls, self._plan)

    def _trainer(self, mailbox: Any, folder: str) -> TorchTrainer:
        work, plan, run, marker = self._work, self._plan, self._run, self._shared / f"{self._name}.marker"
        workers, timeout_s = plan.workers, plan.experiment.parallel.timeout_s
        variables = devices.worker_environment(workers.gpu, workers.threads, workers.memory_is_tight)
        variables["RAY_TRAIN_ENABLE_PRINT_PATCH"] = "0"  # the rank's log takes what is printed
        own = plan.experiment.remote.values()
        # Ray puts these on a command line, which other users can read. A private cluster has inherited them already.
        variables |= {name: value for name, value in own.items() if name in variables or not self._local_scratch}
        if self._local_scratch:
            variables["HOME"] = str(Path.home())  # the daemons have one of their own
        on_one_machine = ipaddress.ip_address(ray.util.get_node_ip_address()).is_loopback
        secrets = known_secrets()

        def train_loop() -> None:  # a closure, since Ray would show a `train_loop_config`, secrets and all
            adopt_secrets(secrets)
            run_rank(work, plan, run, mailbox, marker)

        return lean_trainer(has_dashboard=not self._local_scratch)(
            train_loop,
            torch_config=Rendezvous(workers.backend, timeout_s, folder if on_one_machine else None),
            scaling_config=ScalingConfig(
                num_workers=plan.degrees.workers, use_gpu=workers.gpu, resources_per_worker=workers.resources
            ),
            run_config=RunConfig(
                name=self._name,
                # Not the run's storage, which Ray would use without the run's credentials and retries. It holds no
                # checkpoint, so only the controller looks into it, and that is on this node. Nor may Ray be given a
                # `num_to_keep`: it would fail on deleting what is not there.
                storage_path=folder,
                failure_config=FailureConfig(max_failures=0, controller_failure_limit=0, max_preemption_failures=0),
                callbacks=[reporting_callback(mailbox)],
                worker_runtime_env={"env_vars": literal_env_vars(variables)},
            ),
        )

    def _explain(
        self, error: TrainingFailedError, reported: dict[int, Exception], stalls: dict[int, Stall]
    ) -> RaytrainError:
        if isinstance(error, WorkerGroupError):
            return failures.explain(error.worker_failures | reported, stalls, self._plan)
        return failures.explain_start(str(error), self._plan)

    def _keep_rays_result(self, folder: Path) -> None:
        """With Ray Train's note of the last report, `ray.train.Result.from_path` reads the run's folder."""
        with suppress(OSError, ValueError):  # Ray may have been killed as it wrote
            kept = {f"checkpoints/step-{step}" for step in self._run.checkpoints.steps()}
            if note := with_last_checkpoint((folder / RESULT_FILE).read_bytes(), among=kept):
                (self._run.location / RESULT_FILE).write(note)

    def _remove_shared(self) -> None:
        with suppress(OSError):
            self._shared.remove()
