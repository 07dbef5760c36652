"""The images of a source, each with its label: from a folder for each class, or from a table."""

from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from raytrain.config.schema.data import DataOrigin
from raytrain.core.errors import InputError
from raytrain.data.reading.documents import Reader
from raytrain.data.reading.examples import label_of
from raytrain.data.reading.fields import Columns, fields_of, is_blank, required_column, text_of
from raytrain.data.reading.rows import BadRow, format_of
from raytrain.data.reading.streams import Stream
from raytrain.storage.location import Location

_BESIDE_IMAGES = {"", ".txt", ".md", ".json", ".jsonl", ".csv", ".tsv", ".xml", ".yaml", ".db", ".ini", ".zip"}
_SPLITS = {"train", "val", "valid", "validation", "test"}


class ImageRow(NamedTuple):
    where: str
    source: Location | bytes
    label: Any

    def content(self) -> bytes:
        try:
            return self.source if isinstance(self.source, bytes) else self.source.read()
        except (OSError, ValueError) as error:
            raise BadRow(f"{self.source!s} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def are_tables(files: Sequence[Location], origin: DataOrigin) -> bool:
    return all(format_of(Stream(file), origin.format) != "text" for file in files)


def image_files(files: Sequence[Location]) -> list[Location]:
    return [file for file in files if Stream(file).ending not in _BESIDE_IMAGES]


def images_in_tables(reader: Reader, separator: str | None) -> Iterator[ImageRow]:
    for table in reader.files:

        def meaning(row: Any, columns: Columns, table: Location = table) -> tuple[Location | bytes, Any]:
            return image_in(row, columns, table), label_of(fields_of(row), columns, separator)

        yield from (ImageRow(where, *meant) for where, meant in reader.rows(meaning, [table]))


def image_in(row: Any, columns: Columns, table: Location) -> Location | bytes:
    """A path is relative to its table. The `datasets` library stores an image as its `bytes`, or else its `path`."""
    fields = fields_of(row)
    value = fields[name := required_column(fields, "image", columns)]
    value = value.get("bytes") or value.get("path") if isinstance(value, dict) else value
    if isinstance(value, bytes):
        return value
    if is_blank(value):
        raise BadRow(f"its `{name}` is empty.")
    if "://" in (path := text_of(value, f"`{name}`").strip()):
        return Location(path)
    if table.local:
        return Location(str(table.local.parent / Path(path.replace("\\", "/"))))
    base, mark, query = table.uri.partition("?")
    return Location(base.rpartition("/")[0] + mark + query, PurePosixPath(path).parts)


def images_in_folders(reader: Reader, roots: Sequence[str]) -> Iterator[ImageRow]:
    """A class is the first folder below a named one. Under a pattern, it is the folder that holds the image."""
    prefixes = [f"{root.partition('?')[0].rstrip('/')}/" for root in roots]
    for file in image_files(reader.files):
        path = str(file.local or file.uri.partition("?")[0])
        root = next((prefix for prefix in prefixes if path.startswith(prefix)), None)
        *folders, _ = path.removeprefix(root).split("/") if root else path.split("/")[-2:]
        if len(folders) > 1 and folders[0].lower() in _SPLITS:
            raise InputError(f"{root} has a folder for each split. Name those as data.path and data.val_path.")
        if folders:
            yield ImageRow(str(file), file, folders[0])
        else:
            reader.pass_over(str(file), "it lies in no class's folder.", "Move it into one, name a table of labels")
