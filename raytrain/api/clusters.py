"""Checking a cluster, and describing one to Kubernetes."""

import sys
from dataclasses import asdict
from typing import Any

from raytrain.api import remote
from raytrain.config.schema.experiment import Experiment
from raytrain.config.sweep.variants import without_sweep
from raytrain.launch.connection import jobs_address
from raytrain.launch.doctor.findings import Finding
from raytrain.launch.remote.sending import CURVES_LOST, loses_its_curves
from raytrain.terminal.findings import show_conclusion, show_finding
from raytrain.terminal.messages import MessageView
from raytrain.terminal.output import Output

_SOME_GPU, _CPU_WORKERS_IN_A_POD = "A100", 4


def doctor(experiment: Experiment, *, address: str | None = None, quiet: bool = False) -> dict[str, Any]:
    """Check what an experiment needs, from every node. Gives `ok`, and the `findings` with their mends."""
    if address := address or jobs_address():
        return remote.doctor(experiment, address, quiet=quiet)
    from raytrain.launch.doctor.rounds import make_rounds  # imports torch

    output, findings = Output(sys.stdout, quiet=quiet), list[Finding]()
    for finding in make_rounds(_single(experiment), MessageView(output)):
        show_finding(finding, findings, output)
        findings.append(finding)
    show_conclusion(findings, output)
    return {"ok": all(one.verdict != "failed" for one in findings), "findings": [asdict(one) for one in findings]}


def ray_job(
    experiment: Experiment,
    image: str,
    *,
    secret: str,
    claim: str | None,
    fresh: bool,
    gpu: str | None,
    gpus_per_node: int,
) -> dict[str, Any]:
    from raytrain.data.tokenizing import Means  # imports torch
    from raytrain.launch.remote import kuberay
    from raytrain.planner.described import Description
    from raytrain.tools.forecast import forecast

    notes, uses_gpu = Output(sys.stderr), bool(gpu) or experiment.scaling.use_gpu is True
    options = kuberay.Options(image, secret, claim, gpus_per_node if uses_gpu else _CPU_WORKERS_IN_A_POD, fresh)
    kuberay.check(experiment, options)
    if not uses_gpu and experiment.scaling.use_gpu == "auto":
        notes.warning("The pods get no GPUs. For GPUs, add --gpu KIND or scaling.use_gpu=true.")
    if loses_its_curves(experiment):
        notes.warning(CURVES_LOST)
    # The storage and the run to start from may be out of this machine's reach, and do not bear on the sizes.
    single = _single(experiment).model_copy(update={"start_from": None})
    if uses_gpu:
        resources = Description(gpu or _SOME_GPU, gpus_per_node=gpus_per_node).resources(single)
    else:
        resources = Description.cpus_for(single)
    found, _ = forecast(single, resources, Means())
    if gpu and not found.estimate.fits:
        notes.warning(found.plan.cautions[-1])
    return kuberay.ray_job(experiment, found, options)


def _single(experiment: Experiment) -> Experiment:
    return without_sweep(experiment) if experiment.sweep else experiment
