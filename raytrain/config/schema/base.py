"""The pieces that all sections of the schema are made of."""

import re
from functools import cache
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Discriminator, Field, Tag
from pydantic.fields import FieldInfo

from raytrain.config.presets import preset_in
from raytrain.core.usercode import reference_to

Auto = Literal["auto"]
Count = Annotated[int, Field(ge=1, le=10**15)]
Size = Annotated[int, Field(ge=1, le=2**24)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$", title="text")]
Reference = Annotated[
    str,
    Field(pattern=r"^([^\x00]+\.py|[\w.]+):[\w.]+$", title="`file.py:name` or `package.module:name`"),
    BeforeValidator(lambda value: reference_to(value) if callable(value) else value),
]
Duration = Annotated[
    str, Field(pattern=r"^(0\.\d*[1-9]|[1-9]\d{0,8}(\.\d+)?) ?[smh]$", title="a duration such as `90s`, `10m` or `2h`")
]
Wait = Duration | Annotated[float, Field(gt=0, le=1e6)]


class RelativeToFile:
    """Marks a key whose value names files, which are looked for beside the file that sets it."""


def seconds(duration: str | float) -> float:
    if not isinstance(duration, str):
        return duration
    return float(duration[:-1]) * {"s": 1, "m": 60, "h": 3600}[duration[-1]]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", strict=True, frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )


class UserCode(Section):
    """Your own code."""

    type: Annotated[Reference, RelativeToFile]
    """The function or class to call."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Its keyword arguments."""


USER_CODE, PRETRAINED = "user code", "pretrained"
"""These stand in for a `type:` where that alone does not select the section's class."""


@cache
def type_name(section: type[Section]) -> str:
    """The `type:` that selects a section class."""
    if issubclass(section, UserCode):
        return USER_CODE
    return PRETRAINED if (name := section.model_fields["type"].default) == "auto" else name


def selected_type(value: Any, default: str) -> str:
    keys = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    stated = keys.get("type", preset_in(keys).get("type", default) if default == "gpt" else default)
    if default == "gpt" and stated in ("gpt", "llama", "auto") and PRETRAINED in keys:
        return PRETRAINED
    return USER_CODE if callable(stated) or re.search(r"[:./]", str(stated)) else str(stated)


def by_type(default: str) -> Discriminator:
    """Choose among a union's members by their `type:` key."""

    def tag(value: Any) -> str:
        return tagged(selected_type(value, default)).tag

    return Discriminator(tag)


def tagged(name: str) -> Tag:
    # The brackets keep a tag in an error's location from being taken for a key.
    return Tag(f"<{name}>")


@cache
def sections_of(field: FieldInfo) -> list[type[Section]]:
    """The section classes that a key may hold. The first is the default type."""

    def search(annotation: Any) -> list[type[Section]]:
        if isinstance(annotation, type) and issubclass(annotation, Section):
            return [annotation]
        return [section for argument in get_args(annotation) for section in search(argument)]

    return search(field.annotation)
