"""Writing rows as a table, whole or not at all. Its columns are known only once the last row is."""

import base64
import csv
import json
import math
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from raytrain.core.errors import InputError
from raytrain.core.text import first_line, inert_cell, listed

ENDINGS = (".csv", ".tsv", ".jsonl", ".json", ".parquet")
Rows = list[dict[str, Any]]


def check_output(file: Path) -> None:
    if file.suffix.lower() not in ENDINGS or file.is_dir():
        raise InputError(f"--output: {file} is no table. Name a file that ends in {listed(ENDINGS)}.")


def write_table(file: Path, chunks: Iterable[Rows], last: str) -> int:
    """Gives the number of rows. The column `last` stays so."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=file.parent, prefix=".predict-") as folder,
        Path(folder, "rows").open("w+b") as spool,
    ):
        names, sizes = dict[str, None](), []
        for rows in chunks:
            names |= {name: None for row in rows for name in row if name != last}
            sizes.append(len(rows))
            pickle.dump(rows, spool)

        def again() -> Iterator[Rows]:
            spool.seek(0)
            return (pickle.load(spool) for _ in sizes)

        draft, columns, ending = Path(folder, "table"), [*names, last], file.suffix.lower()
        if ending == ".parquet":
            _write_parquet(draft, again, columns)
        else:
            _write_text(draft, (row for rows in again() for row in rows), columns, ending)
        draft.replace(file)
    return sum(sizes)


def _write_text(file: Path, rows: Iterator[dict[str, Any]], columns: list[str], ending: str) -> None:
    with file.open("w", encoding="utf-8", errors="backslashreplace", newline="") as text:
        if ending == ".jsonl":
            text.writelines(f"{_as_json(row)}\n" for row in rows)
        elif ending == ".json":
            text.write("[")
            text.writelines(f"{',' * bool(number)}\n{_as_json(row)}" for number, row in enumerate(rows))
            text.write("\n]\n")
        else:
            writer = csv.writer(text, delimiter="\t" if ending == ".tsv" else ",")
            writer.writerow(map(inert_cell, columns))
            writer.writerows([_cell(row.get(name)) for name in columns] for row in rows)


def _as_json(value: Any) -> str:
    def as_text(other: Any) -> str:
        return base64.b64encode(other).decode() if isinstance(other, bytes) else str(other)

    strict = json.loads(json.dumps(value, default=as_text), parse_constant=lambda _: None)  # JSON has no NaN
    return json.dumps(strict, ensure_ascii=False)


def _cell(value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return inert_cell(_as_json(value) if isinstance(value, list | dict | bool | bytes) else str(value))


def _write_parquet(file: Path, chunks: Any, columns: list[str]) -> None:
    import pyarrow
    import pyarrow.parquet

    def table(rows: Rows, schema: Any = None) -> Any:
        return pyarrow.table({name: [row.get(name) for row in rows] for name in columns}, schema=schema)

    try:
        schema = pyarrow.unify_schemas([table(rows).schema for rows in chunks()], promote_options="permissive")
        with pyarrow.parquet.ParquetWriter(file, schema) as writer:
            for rows in chunks():
                writer.write_table(table(rows, schema))
    except (pyarrow.ArrowException, OverflowError) as error:
        raise InputError(f"The rows do not fit Parquet's columns: {first_line(error)} Write .jsonl instead.") from None
