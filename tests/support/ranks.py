"""Training on forked gloo ranks. All but Ray is real: the plan, the engine, the record and the checkpoints."""

import gc
import multiprocessing
import os
import tempfile
import time
import traceback
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from raytrain.core.events import DriverLink, Metrics, WarningEvent
from raytrain.core.hub import import_extra
from raytrain.core.usercode import working_in
from raytrain.data.prepare import prepare_data
from raytrain.engine.loop import train
from raytrain.models.pretrained import with_revision
from raytrain.planner.planning import make_plan
from raytrain.planner.resources import this_machine
from raytrain.runs.catalog import create_run, find_match
from raytrain.runs.folder import RunFolder
from raytrain.runs.identity import identity_of
from raytrain.runs.lookup import locate_run
from raytrain.runs.record import read_record
from raytrain.runs.recorder import recording
from raytrain.runs.resumed import with_defaults_of_its_run
from raytrain.storage.location import Location
from raytrain.tensors import devices
from raytrain.verification.comparison import compare, in_fp32
from raytrain.verification.layout_steps import probe
from tests.support import checked_group
from tests.support.nccl_replay import replay

import_extra("peft", "The tests")  # as raytrain imports it
TIMEOUT_S, _GRACE_S = 300, 5
# Ranks fork from a process that has imported everything, but has run no threads and has not touched CUDA.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(
    [
        "torch._dynamo",
        __name__,
        *(f"transformers.models.{name}.modeling_{name}" for name in ("auto", "gpt2", "llama", "t5")),
    ]
)


class RankError(Exception):
    pass


@dataclass
class Outcome:
    run: object
    plan: object
    events: list
    returned: list
    """What `inspect` gave on each rank."""

    def series(self, name):
        return [line[name] for line in read_record(self.run.record_file) if name in line]

    def tensors(self, prefix="", step=None):
        folder = self.run.checkpoints.at(step or self.run.checkpoints.steps()[-1]).location.local
        stored = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
        wanted = {name: entry for name, entry in stored.items() if name.startswith(prefix)}
        tensors = {name: torch.empty(entry.size, dtype=entry.properties.dtype) for name, entry in wanted.items()}
        dcp.load(tensors, checkpoint_id=folder, no_dist=True)
        return {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}

    def weights(self):
        return self.tensors("model.")

    def result(self):
        """All that a layout must not change."""
        series = {name: self.series(name) for name in ("train/loss", "train/grad_norm", "val/loss")}
        return series | {"weights": self.weights()}

    def warnings(self):
        return [event.text for event in self.events if isinstance(event, WarningEvent)]


def outcome_of(result):
    """Of a result of the command, or of `raytrain.submit`."""
    path = result["path"] if isinstance(result, dict) else result.path
    return Outcome(locate_run(path, Location("runs")), None, [], [])


def plan_of(experiment, **options):
    with working_in(experiment.working_dir):
        return make_plan(experiment, prepare_data(experiment), this_machine(), **options)


def train_on_ranks(experiment, *, inspect=None, fresh=True, stop_at=None, compile_backend="aot_eager"):
    """With `stop_at`, the last rank alone hears of a stop during that step."""
    experiment = with_revision(experiment)
    with working_in(experiment.working_dir):
        experiment = with_defaults_of_its_run(
            experiment, lambda variant: identity_of(variant, prepare_data(variant).fingerprint), fresh=fresh
        )
        data = prepare_data(experiment)
        match = find_match(experiment, identity_of(experiment, data.fingerprint), fresh=fresh)
        plan = make_plan(experiment, data, this_machine(), start=match.start)
    run = create_run(experiment, match.identity, match.start) if fresh else match.run
    events = []
    stopping = suppress(KeyboardInterrupt) if stop_at else nullcontext()
    with stopping, recording(plan, run, lambda text: events.append(WarningEvent(text))) as recorder:

        def handle(event):
            events.append(event)
            recorder.handle(event)

        recorder.begin_attempt(plan)
        arguments = (plan, run, inspect, stop_at, compile_backend)
        returned = on_ranks(plan.degrees.workers, _train, *arguments, handle=handle, gpu=plan.workers.gpu)
        if stop_at:
            raise KeyboardInterrupt
    return Outcome(run, plan, events, returned)


def verify_on_ranks(experiment, steps=3):
    plan = plan_of(in_fp32(experiment))
    plan = replace(plan, dropout=plan.dropout and experiment.train.exact_dropout)
    run, events = RunFolder(Location(experiment.storage), "verify", 1), []
    on_ranks(plan.degrees.workers, _probe, plan, run, steps, handle=events.append, gpu=plan.workers.gpu)
    return compare(plan, run, [event.values for event in events if isinstance(event, Metrics)])


def _probe(send, plan, run, steps):
    probe(plan, run, DriverLink(send), steps=steps)


def _train(send, plan, run, inspect, stop_at, compile_backend):
    done, is_last_rank = [], dist.get_rank() == plan.degrees.workers - 1
    link = DriverLink(send, lambda: bool(stop_at) and is_last_rank and stop_at - 1 in done, done.append)
    with working_in(plan.experiment.working_dir), torch.compiler.set_stance(force_backend=compile_backend):
        training = train(plan, run, link)
    return inspect(training) if inspect else None


def on_ranks(count, function, *arguments, handle=None, gpu=False):
    """Call `function(send, *arguments)` on each rank of a new process group, and give what each returned.

    On CPUs the group is held to NCCL's rules.
    """
    with tempfile.TemporaryDirectory() as folder:
        pipes = [_PROCESSES.Pipe(duplex=False) for _ in range(count)]
        processes = [
            _PROCESSES.Process(
                target=_rank, args=(rank, count, folder, gpu, dict(os.environ), end, function, arguments)
            )
            for rank, (_, end) in enumerate(pipes)
        ]
        try:
            for process, (_, end) in zip(processes, pipes, strict=True):
                process.start()
                end.close()
            _listen([reader for reader, _ in pipes], handle)
            left = [torch.load(f"{folder}/returned-{rank}", weights_only=False) for rank in range(count)]
            replay([trace for _, trace in left])
            return [returned for returned, _ in left]
        finally:
            for process in processes:
                process.kill()
                process.join()


def _listen(readers, handle):
    """After an error, rank 0 gets a moment to announce a checkpoint that it was finishing, as it does under Ray."""
    deadline, first, errors = time.monotonic() + TIMEOUT_S, readers[0], []
    while (first in readers if errors else readers) and (ready := wait(readers, deadline - time.monotonic())):
        for reader in ready:
            kind, content = reader.recv()
            if kind == "event":
                handle(content)
                continue
            readers.remove(reader)
            if kind == "error":
                errors.append(content)
                deadline = min(deadline, time.monotonic() + _GRACE_S)
    if errors:
        raise RankError(errors[0])
    assert not readers, "the ranks hang"


def _rank(rank, count, folder, gpu, environment, pipe, function, arguments):
    gc.freeze()  # or the first full collection would copy the whole of the parent's memory
    try:
        os.environ.clear()
        os.environ.update(environment)
        devices.occupy(torch.device("cuda", rank) if gpu else torch.device("cpu"), threads=1)
        store, timeout = dist.FileStore(f"{folder}/store", count), timedelta(seconds=TIMEOUT_S)
        checked_group.register()
        dist.init_process_group(
            "nccl" if gpu else checked_group.BACKEND, store=store, rank=rank, world_size=count, timeout=timeout
        )
        returned = function(lambda event: pipe.send(("event", event)), *arguments)
        torch.save((returned, checked_group.trace), f"{folder}/returned-{rank}")
        pipe.send(("done", None))
    except BaseException:
        pipe.send(("error", traceback.format_exc()))
    time.sleep(TIMEOUT_S)  # until it is killed: the others may still be talking to it
