"""A frozen model's output layer, kept back so that its logits are made only a few tokens at a time."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from raytrain.config.plan import OutputLayer
from raytrain.parallel.model import ParallelModel
from raytrain.parallel.readings import whole_logits
from raytrain.parallel.tensor.layers import SplitLogits
from raytrain.tensors import devices


class TeacherHead:
    """A forward pass of the model leaves its last hidden states here, and gives nothing of use."""

    def __init__(self, model: ParallelModel, head: OutputLayer) -> None:
        self._layer: Any = model.module.get_submodule(head.name)
        self._head, self._split = head, model.split_layers.get(head.name)
        self._is_sharded = model.mesh.copies.shards.size > 1
        self._dtype = max(model.spec.stored_dtypes.values(), key=lambda dtype: dtype.itemsize, default=torch.float32)
        self._weights: list[Tensor] = []
        self.hidden = torch.empty(0)
        """Those of the last microbatch, token by token."""
        self._layer.forward = self._keep

    def logits(self, hidden: Tensor, places: Tensor, split: SplitLogits | None) -> Tensor:
        """Of all classes, or of this rank's under `split`."""
        logits = F.linear(hidden[places], *(one.to(hidden.dtype) for one in self._weights)).float() * self._head.scale
        logits = logits if self._head.cap is None else self._head.cap * logits.tanh()
        if split:
            return logits if self._split else logits[:, split.own.start : split.own.stop]
        return whole_logits(logits, places, self._split)

    def _keep(self, hidden: Tensor) -> Tensor:
        if not self._weights:  # FSDP frees what it has gathered, and the student's pass comes later
            own = (one for one in (self._layer.weight, self._layer.bias) if one is not None)
            self._weights = [one.to(self._dtype).clone() if self._is_sharded else one for one in own]
        self.hidden = hidden.to(devices.compute_dtype(hidden)).flatten(0, -2)
        return hidden[..., :1]
