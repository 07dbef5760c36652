"""Finding and calling what `type: file.py:name` or `type: package.module:name` names."""

import ast
import functools
import hashlib
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import chdir, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from raytrain.core.errors import InputError, RaytrainError, is_users_file, user_traceback
from raytrain.core.text import did_you_mean


def code_file(reference: str) -> Path | None:
    """The file of a `file.py:name` reference."""
    source = reference.rpartition(":")[0]
    return Path(source) if source.endswith(".py") else None


@contextmanager
def working_in(folder: str) -> Iterator[None]:
    """Run users' code where its relative paths and its own packages are."""
    sys.path.insert(0, folder)
    try:
        with chdir(folder):
            yield
    finally:
        sys.path.remove(folder)


def resolve(reference: str) -> Callable[..., Any]:
    source, _, name = reference.rpartition(":")
    file = code_file(reference)
    try:
        module = _run_file(file, file.read_bytes()) if file else importlib.import_module(source)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(f"{error.name}."):
            raise InputError(f"{reference}: there is no module `{source}`. Install it, or name a .py file.") from None
        raise InputError(f"{source} could not be imported:\n{user_traceback(error)}") from None
    try:
        found: Any = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        raise InputError(f"{source} does not define `{name}`.{did_you_mean(name, dir(module))}") from None
    if not callable(found):
        raise InputError(f"{reference} is a {type(found).__name__}. Name a function or a class.")
    return found


def call(reference: str, args: Mapping[str, Any], *first: Any) -> Any:
    """Call the user's factory with raytrain's arguments `first`, then those under `args:`."""
    factory = resolve(reference)
    if mismatch := signature_mismatch(factory, *first, **args):
        raise InputError(f"{reference} cannot be called with its `args`: {mismatch}.")
    try:
        return factory(*first, **args)
    except Exception as error:
        raise RaytrainError(f"{reference} failed:\n{user_traceback(error)}") from None


def takes_inputs(function: Callable[..., Any], args: Mapping[str, Any], count: int) -> bool:
    """Whether the function needs `count` leading arguments that `args` does not give."""
    needs_more = signature_mismatch(function, **args) is not None
    return needs_more and signature_mismatch(function, *[None] * count, **args) is None


def signature_mismatch(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str | None:
    """Why the function would reject these arguments, if it would."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # written in C
        return None
    try:
        signature.bind_partial(*args, **kwargs)  # names a misspelt argument, where `bind` names the missing one
        signature.bind(*args, **kwargs)
    except TypeError as error:
        return f"{error} (it takes {', '.join(signature.parameters) or 'nothing'})"
    return None


@functools.cache
def _run_file(file: Path, source: bytes) -> ModuleType:
    """Import a file from its text: Python's bytecode cache misses an edit of the same size within a second."""
    name = file.stem if file.stem.isidentifier() else "user_code"
    imported = sys.modules.get(name)
    if imported and getattr(imported, "__file__", None) != str(file):
        name = f"{name}_{hashlib.sha256(bytes(file)).hexdigest()[:8]}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(file)
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))  # last, so that a `tokenizers.py` beside it hides no library
    exec(compile(source, str(file), "exec"), module.__dict__)
    return module


def local_sources(reference: str, working_dir: Path) -> set[Path]:
    """The user's own files behind a reference: the named one, and what it imports from beside it."""
    file = code_file(reference)
    roots = [file.parent, working_dir] if file else [working_dir]
    pending = [file] if file else _module_files(reference.partition(":")[0], roots)
    found: set[Path] = set()
    while pending:
        if (path := pending.pop()) not in found:
            found.add(path)
            for module in _imported_names(path):
                pending += _module_files(module, [path.parent, *roots])
    return found


def imports(reference: str, working_dir: Path, package: str) -> bool:
    """Whether the code is that package's, or its sources import it. None of it is run."""
    module = reference.partition(":")[0]
    installed = _module_files(module, list(map(Path, sys.path))) if not code_file(reference) else []
    names = (name for file in {*local_sources(reference, working_dir), *installed} for name in _imported_names(file))
    return any(name.partition(".")[0] == package for name in (module, *names))


def reference_to(code: Any) -> str:
    """How an experiment names a class or a function. A file of the user's own goes by its path, as workers need."""
    module, name = sys.modules.get(getattr(code, "__module__", "")), getattr(code, "__qualname__", "<")
    if "<" in name or not (file := getattr(module, "__file__", None)) or not module:
        raise InputError(f"{code!r} cannot be imported by the workers. Define it at the top level of a .py file.")
    if module.__name__ == "__main__" and "__main__" not in Path(file).read_text("utf-8"):
        raise InputError(f'The workers import {file} for `{name}`. Put its work under `if __name__ == "__main__":`.')
    is_by_name = bool(module.__package__) or not is_users_file(file)
    return f"{module.__spec__.name if is_by_name and module.__spec__ else Path(file).absolute()}:{name}"


def _module_files(module: str, roots: list[Path]) -> list[Path]:
    stems = [root.joinpath(*module.split(".")) for root in roots]
    return [path for stem in stems for path in (Path(f"{stem}.py"), stem / "__init__.py") if path.is_file()]


def _imported_names(path: Path) -> Iterator[str]:
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError):  # importing it will say so
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module or ""
            yield from (f"{node.module or ''}.{alias.name}" for alias in node.names)
