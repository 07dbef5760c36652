"""A run's data as MLflow's dataset inputs."""

import json
from collections.abc import Iterator
from typing import Any

from raytrain.config import yaml12
from raytrain.runs.folder import RunFolder
from raytrain.runs.identity import data_content
from raytrain.storage.digests import digest_of

_LONGEST_NAME, _MOST = 250, 100


def dataset_inputs(run: RunFolder) -> list[Any]:
    """A digest changes with the content of any of the run's data."""
    from mlflow.entities import Dataset, DatasetInput, InputTag

    data = yaml12.read_plain(run.experiment_text(), str(run.experiment_file)).get("data") or {}
    content = data_content(run.info()["identity"])
    return [
        DatasetInput(
            Dataset(name[-_LONGEST_NAME:], digest_of(content, source)[:16], kind, json.dumps(source)),
            [InputTag("mlflow.data.context", context)],
        )
        for part in (data.get("mix") or [data])[:_MOST]
        for context, name, kind, source in _sources(part)
    ]


def _sources(part: dict[str, Any]) -> Iterator[tuple[str, str, str, dict[str, Any]]]:
    """Each with its context, its name, and the type and the fields of MLflow's source."""
    for context, files, split in (("training", "path", "split"), ("validation", "val_path", "val_split")):
        paths = part.get(files) or []
        for path in [paths] if isinstance(paths, str) else paths[:_MOST]:
            scheme, is_remote, _ = path.partition("://")
            name = path.partition("?")[0].rstrip("/").rpartition("/")[2]
            yield context, name, scheme if is_remote else "local", {"uri": path}
        if part.get("dataset") and part.get(split):
            source = {"path": part["dataset"], "config_name": part.get("subset"), "split": part[split]}
            yield context, f"{part['dataset']}:{part[split]}", "hugging_face", source
    if "type" in part and not part.get("path") and not part.get("dataset"):
        yield "training", part["type"].rpartition("/")[2], "code", {"tags": {"mlflow.source.name": part["type"]}}
