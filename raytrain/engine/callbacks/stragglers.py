"""Finding a slow worker. All take as long over a step, since they wait for it, so what tells is who does not wait."""

import math
import re
import socket
import sys
import threading
from statistics import median

from raytrain.core.events import Straggling
from raytrain.engine.train_state import TrainState
from raytrain.tensors import devices

_LOOK_EVERY_S, _FEWEST_LOOKS, _LOOKS_FOR_A_VERDICT = 0.02, 50, 500
_LEAST_SHARE = 0.2
_MAY_BE_WAITING = re.compile(r"/torch/(distributed|autograd|nn/parallel)/|/raytrain/parallel/")


class StragglerWatch:
    """A thread looks at where its rank is, now and then. A GPU, which works behind its back, is timed on a product."""

    def __init__(self) -> None:
        self._looks = self._busy = 0
        self._closed, self._is_looking, self._verdict = threading.Event(), False, Straggling(None)

    def on_step_end(self, training: TrainState) -> None:
        if training.mesh.stage.size == 1:
            return
        if not self._is_looking:  # the first step warms up
            self._is_looking = True
            threading.Thread(target=self._look, args=(threading.get_ident(),), name="stragglers", daemon=True).start()
        elif training.reports:
            looks = min(training.mesh.world.gather(self._looks))
            if looks >= (_FEWEST_LOOKS if training.saves else _LOOKS_FOR_A_VERDICT):
                self._judge(training, looks)

    def close(self) -> None:
        self._closed.set()

    def _look(self, thread: int) -> None:
        while not self._closed.wait(_LOOK_EVERY_S):
            self._busy += not _MAY_BE_WAITING.search(sys._current_frames()[thread].f_code.co_filename)
            self._looks += 1

    def _judge(self, training: TrainState, looks: int) -> None:
        """A worker is compared with those of its own pipeline stage, which have the same work."""
        mesh = training.mesh
        busy, seconds = self._busy / self._looks, devices.product_seconds(mesh.device)
        self._looks = self._busy = 0
        peers = mesh.stage.gather((busy, seconds))
        usual_busy, usual_seconds = (median(sorted(values)[:-1]) for values in zip(*peers, strict=True))
        own = max(busy - usual_busy, 1 - usual_seconds / seconds if seconds else 0)
        lags, hosts = zip(*mesh.world.gather((own, socket.gethostname())), strict=True)
        rank = max(range(len(lags)), key=lags.__getitem__)
        is_slow = lags[rank] > max(_LEAST_SHARE, 3 / math.sqrt(looks))  # the second is beyond chance
        verdict = Straggling(rank, hosts[rank], lags[rank]) if is_slow else Straggling(None)
        if verdict != self._verdict:
            training.link.send(verdict)
        self._verdict = verdict
