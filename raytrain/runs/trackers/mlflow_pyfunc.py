"""The files by which MLflow knows a pyfunc: its code, signature, input example and requirements."""

import io
from pathlib import Path
from typing import Any

Columns = dict[str, list[str]]
"""The names that each input may have."""


def save_pyfunc(folder: Path, package: Path, columns: Columns, output: str, requirements: list[str]) -> None:
    """`output` is `vector`, or a classifier's problem type. Any other gives text."""
    import mlflow.pyfunc

    mlflow.pyfunc.save_model(
        str(folder),
        loader_module=f"{package.name}.pyfunc",
        code_paths=[str(package)],
        signature=_signature(columns, output),
        input_example=_example(columns),
        pip_requirements=requirements,
    )


def _signature(columns: Columns, output: str) -> Any:
    from mlflow.models import ModelSignature
    from mlflow.types.schema import Array, ColSpec, DataType, ParamSchema, ParamSpec, Schema

    inputs = [
        ColSpec("binary" if role == "image" else "string", name, required=role != "text_pair" and not names[1:])
        for role, names in columns.items()
        for name in names
    ]
    kinds = {"regression": DataType.double, "multi_label_classification": Array(DataType.string)}
    kinds |= {"vector": Array(DataType.double)}
    params = ParamSchema([ParamSpec("max_new_tokens", "long", 64)]) if "prompt" in columns else None
    return ModelSignature(Schema(inputs), Schema([ColSpec(kinds.get(output, "string"), "prediction")]), params)


def _example(columns: Columns) -> Any:
    import pandas
    from PIL import Image

    (role, (name, *_)), *_ = columns.items()
    Image.new("RGB", (8, 8)).save(image := io.BytesIO(), "png")
    return pandas.DataFrame({name: [image.getvalue() if role == "image" else "the"]})
