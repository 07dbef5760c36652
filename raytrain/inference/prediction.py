"""`raytrain predict`: each row of some files, with what a trained model makes of it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

from raytrain.config.schema.data import Sources
from raytrain.core.errors import InputError, RaytrainError, user_traceback
from raytrain.core.usercode import working_in
from raytrain.data.images import decoded
from raytrain.data.reading.documents import Reader
from raytrain.data.reading.finding import size_of, training_files
from raytrain.data.reading.image_files import ImageRow, are_tables, image_files, image_in
from raytrain.data.reading.queries import query_of
from raytrain.data.reading.rows import BadRow, Repeated
from raytrain.data.tokenizing import Means
from raytrain.inference.predictors import predictor_of, required_settings
from raytrain.inference.tables import check_output, write_table
from raytrain.inference.trained import TrainedModel
from raytrain.portable.predictor import NoRoomError, Predictor, Settings
from raytrain.storage.location import Location

Place = Literal["auto", "driver", "cluster"]
COLUMN = "prediction"
_ROWS_IN_A_TASK, _TASKS_AT_ONCE, _CLUSTER_PAYS_FROM_BYTES = 256, 256, 32_000_000


class _Row(NamedTuple):
    where: str
    values: dict[str, Any]
    query: dict[str, Any] | BadRow


@dataclass(frozen=True)
class _Queries:
    """A task."""

    rows: list[_Row]
    files: list[Location]


@dataclass(frozen=True)
class Predict:
    """Gives each row's prediction, or its `BadRow`. A process loads the model once."""

    trained: TrainedModel
    batch_size: int
    max_tokens: int
    _loaded: ClassVar[dict[str, Predictor]] = {}

    def __call__(self, task: _Queries) -> Iterator[list[Any]]:
        queries = [_with_image(row.query) for row in task.rows]
        while True:
            places = [place for place, query in enumerate(queries) if not isinstance(query, BadRow)]
            try:
                found = iter(self._predictor()([queries[place] for place in places], self.batch_size, self.max_tokens))
                break
            except NoRoomError as error:
                queries[places[error.args[1]]] = BadRow(f"{error.args[0]}.")
        yield [query if isinstance(query, BadRow) else next(found) for query in queries]

    def _predictor(self) -> Predictor:
        if (key := self.trained.checkpoint.location.uri) not in self._loaded:
            self._loaded[key] = predictor_of(self.trained.with_tokenizer())
        return self._loaded[key]

    def unload(self) -> None:
        self._loaded.clear()


def predict(work: Predict, paths: Sequence[str], output: Path, place: Place, means: Means) -> dict[str, Any]:
    trained, data = work.trained, work.trained.experiment.data
    settings = required_settings(trained)
    assert isinstance(data, Sources)
    check_output(output)
    named = [path if "://" in path else str(Path(path).expanduser().absolute()) for path in paths]
    origin = data.parts[0].model_copy(update={"path": named, "dataset": None})
    files = training_files(origin, trained.run.storage.local)
    if output.exists() and any(file.local and file.local.samefile(output) for file in files):
        raise InputError(f"--output: {output} is among the data. Name another file.")
    size = sum(map(size_of, files))
    is_on_cluster = place == "cluster" or (place == "auto" and size >= _CLUSTER_PAYS_FROM_BYTES)
    with means.progress("predicting", size) as on_read:
        reader = Reader(files, origin, data.on_bad_row == "skip", on_read)
        tasks = _in_tasks(_rows(reader, settings), trained.checkpoint.location / "manifest.json")
        try:
            with working_in(trained.experiment.working_dir):
                results = _on_cluster(work, tasks, means) if is_on_cluster else ((one, work(one)) for one in tasks)
                count = write_table(output, (_finished(task, found, reader) for task, found in results), COLUMN)
        except (RaytrainError, OSError):
            raise
        except Exception as error:
            raise RaytrainError(f"The prediction failed:\n{user_traceback(error)}") from None
        finally:
            work.unload()
    told = {"run": str(trained.run), "step": trained.checkpoint.step, "path": str(output), "rows": count}
    return told | {"skipped": reader.skipped, "faults": reader.faults}


def _rows(reader: Reader, settings: Settings) -> Iterator[_Row]:
    has_images = settings.task == "image_classification"
    if has_images and not are_tables(reader.files, reader.origin):
        yield from (_Row(str(file), {"image": str(file)}, {"image": file}) for file in image_files(reader.files))
        return
    of_text = partial(query_of, task=settings.task, is_chat=settings.is_chat, is_reward=settings.is_reward)
    for table in reader.files:
        for where, row in reader.rows(lambda row, _columns: {"text": row} if isinstance(row, str) else row, [table]):
            if not isinstance(row, dict) or any(isinstance(value, Repeated) for value in row.values()):
                reader.pass_over(where, "it must be an object that has each name once.")
                continue
            if COLUMN in row:
                raise InputError(f"{where}: it has a `{COLUMN}` already. Rename that column.")
            try:
                columns = reader.origin.columns
                yield _Row(
                    where, row, {"image": image_in(row, columns, table)} if has_images else of_text(row, columns)
                )
            except BadRow as fault:
                yield _Row(where, row, fault)


def _in_tasks(rows: Iterator[_Row], checkpoint: Location) -> Iterator[_Queries]:
    if not (some := list(islice(rows, _ROWS_IN_A_TASK))):
        raise InputError("--data: there is no row. Name a table, or for images a folder.")
    while some:
        images = (row.query.get("image") for row in some if isinstance(row.query, dict))
        yield _Queries(some, [checkpoint, *(one for one in images if isinstance(one, Location))])
        some = list(islice(rows, _ROWS_IN_A_TASK))


def _on_cluster(work: Predict, tasks: Iterator[_Queries], means: Means) -> Iterator[tuple[_Queries, Iterable[Any]]]:
    assert means.cluster_map
    mapping, work = means.cluster_map(on_gpus=True), replace(work, trained=replace(work.trained, tokenizer=None))
    while window := list(islice(tasks, _TASKS_AT_ONCE)):
        bare = [replace(task, rows=[row._replace(values={}) for row in task.rows]) for task in window]
        yield from zip(window, mapping(work, bare), strict=True)


def _with_image(query: Any) -> Any:
    if isinstance(query, BadRow) or "image" not in query:
        return query
    try:
        decoded(content := ImageRow("", query["image"], None).content())
    except BadRow as fault:
        return fault
    return {"image": content}


def _finished(task: _Queries, results: Iterable[list[Any]], reader: Reader) -> list[dict[str, Any]]:
    """A row that is skipped keeps its place."""
    rows = []
    for row, found in zip(task.rows, chain.from_iterable(results), strict=True):
        if is_bad := isinstance(found, BadRow):
            reader.pass_over(row.where, str(found))
        rows.append(row.values | {COLUMN: None if is_bad else found})
    return rows
