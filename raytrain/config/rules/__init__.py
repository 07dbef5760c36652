"""Values that are valid one by one, but cannot work together.

A rule takes the sections that its parameters name, so it can run while other sections of the file are still wrong.
"""

import inspect
from collections.abc import Mapping
from typing import Any

from raytrain.config.rules import layout, learning
from raytrain.config.rules.base import Conflict, Conflicts

__all__ = ["Conflict", "conflicts"]


def conflicts(sections: Mapping[str, Any]) -> Conflicts:
    for check in (*learning.rules, *layout.rules):
        names = inspect.signature(check).parameters
        if all(name in sections for name in names):
            yield from check(*(sections[name] for name in names))
