"""Forming the process group through a file, for workers on one machine.

Ray Train's own way has rank 0 listen on every interface, and makes torch ask DNS for the name of the loopback address.
The controller loads this module, and starts seconds sooner because torch is not imported at its top.
"""

import uuid
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import ray
from ray.train.backend import Backend, BackendConfig


@dataclass
class FileRendezvous(BackendConfig):
    """Stands in for a `TorchConfig`."""

    backend: str
    folder: str
    timeout_s: float = 1800

    @property
    def backend_cls(self) -> type[Backend]:
        return _FileBackend


class _FileBackend(Backend):
    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: FileRendezvous) -> None:
        file, size = str(Path(backend_config.folder, uuid.uuid4().hex)), len(worker_group)
        ray.get(
            [worker_group.execute_single_async(rank, _join, backend_config, file, rank, size) for rank in range(size)]
        )
        # Not waited for: the controller now starts one more actor, and the workers would be idle.
        worker_group.execute_async(_import_engine)


def _import_engine() -> None:
    import raytrain.engine.loop  # noqa: F401


def _join(config: FileRendezvous, file: str, rank: int, size: int) -> None:
    import torch.distributed as dist

    store, timeout = dist.FileStore(file, size), timedelta(seconds=config.timeout_s)
    dist.init_process_group(config.backend, store=store, rank=rank, world_size=size, timeout=timeout)
