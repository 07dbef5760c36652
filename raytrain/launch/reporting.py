"""Metrics and checkpoints for Ray Train's dashboard and `Result`, from a thread, since `report` makes all ranks wait.

Rank 0 sets the pace, and what comes while a report is under way joins the next. Nothing is uploaded: a checkpoint is
named by its place in the run's folder.
"""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import ray.train
from ray.train.collective import broadcast_from_rank_zero

from raytrain.core.events import CheckpointWritten, DriverLink, Event, Metrics
from raytrain.core.text import first_line

log = logging.getLogger(__name__)
_REPORT_EVERY_S, _LAST_REPORT_WITHIN_S, _STEPS_REMEMBERED = 5.0, 20.0, 64


class _Reporter(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="ray-train-reports", daemon=True)
        self.ending, self._lock = threading.Event(), threading.Lock()
        self._latest: dict[str, Any] = {}
        self._unsaved: dict[int, dict[str, Any]] = {}
        self._saved: dict[str, Any] | None = None
        self._has_news = False

    def take(self, event: Event) -> None:
        with self._lock:
            if isinstance(event, Metrics):
                self._latest = self._unsaved[event.step] = self._latest | event.values | {"step": event.step}
                self._unsaved = dict(list(self._unsaved.items())[-_STEPS_REMEMBERED:])
            elif isinstance(event, CheckpointWritten):
                self._saved = self._unsaved.get(event.step, {"step": event.step})
            self._has_news |= isinstance(event, Metrics | CheckpointWritten)

    def run(self) -> None:
        try:
            is_last, is_first_rank = False, ray.train.get_context().get_world_rank() == 0
            while not is_last:
                metrics, checkpoint, is_last = self._next() if is_first_rank else ({}, None, False)
                is_last = broadcast_from_rank_zero(is_last)
                ray.train.report(metrics, checkpoint, checkpoint_upload_mode=ray.train.CheckpointUploadMode.NO_UPLOAD)
        except Exception as error:  # the record and the trackers do not depend on it
            log.warning("Ray Train gets no more reports: %s", first_line(error))

    def _next(self) -> tuple[dict[str, Any], Any, bool]:
        while not (is_last := self.ending.wait(_REPORT_EVERY_S)) and not self._has_news:
            pass
        with self._lock:
            saved, self._saved, self._has_news = self._saved, None, False
        if not saved:
            return self._latest, None, is_last
        storage = ray.train.get_context().get_storage()
        path = f"{storage.experiment_fs_path}/checkpoints/step-{saved['step']}"
        return saved, ray.train.Checkpoint(path, storage.storage_filesystem), is_last


@contextmanager
def reporting_to_ray(link: DriverLink) -> Iterator[DriverLink]:
    reporter = _Reporter()
    reporter.start()

    def send(event: Event) -> None:
        link.send(event)
        reporter.take(event)

    yield replace(link, send=send)
    reporter.ending.set()  # not after an error, when the other ranks may never come
    reporter.join(_LAST_REPORT_WITHIN_S)
