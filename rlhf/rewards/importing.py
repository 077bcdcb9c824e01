"""The user's own code: what `file.py:name` or `module:name` names, its source files, and its frames in a traceback."""

import ast
import hashlib
import pkgutil
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from rlhf.errors import UserError

_SPEC = re.compile(r"(.+\.py|[\w.]{2,}):([\w.<>]+)")
_PACKAGE = Path(__file__).resolve().parents[1]
_loaded: dict[Path, tuple[dict[Path, bytes], ModuleType]] = {}  # each file's sources when it ran, and its module


def names_rubric(spec: str) -> bool:
    return spec.endswith((".yaml", ".yml"))


def names_code(spec: str) -> bool:
    """Whether it names a function, a class or a rubric, which its user may mend, and not a model."""
    if spec.endswith(".py"):
        raise UserError(f"name the reward function too, as {spec}:function")
    return names_rubric(spec) or bool(_SPEC.fullmatch(spec))


def import_object(spec: str, role: str = "reward") -> Any:
    """The function or class that `file.py:name` or `module:name` names. `role` is what errors call it."""
    if "<lambda>" in spec or "<locals>" in spec:
        raise UserError(f"the {role} {spec} was an object in a program, and has no name to load it by: pass it again")
    if not _SPEC.fullmatch(spec):
        raise UserError(f"cannot load the {role} {spec}: name it as file.py:name or module:name")
    place, name = spec.rsplit(":", 1)
    if place.endswith(".py") and not Path(place).is_file():
        raise UserError(f"cannot load the {role} {spec}: there is no such file")
    try:
        found = attrgetter(name)(_module(Path(place))) if place.endswith(".py") else pkgutil.resolve_name(spec)
    except (Exception, SystemExit) as error:
        cause = f"cannot load the {role} {spec}: {type(error).__name__}: {error}"
        raise UserError(f"{cause}\n\n{user_traceback(error)}" if user_frames(error) else cause) from error
    if not callable(found):
        raise UserError(f"the {role} {spec} is not a function or a class")
    return found


def user_traceback(error: BaseException) -> str:
    """As Python prints it, with only the frames in the user's own code. If there are none, with the last frame."""
    whole = traceback.TracebackException.from_exception(error)
    waiting = [whole]
    while waiting:
        each = waiting.pop()
        each.stack[:] = [*filter(_is_users, each.stack)] or each.stack[-1:]
        waiting += filter(None, [each.__cause__, each.__context__, *(each.exceptions or ())])
    return "".join(whole.format()).rstrip()


def user_frames(error: BaseException) -> list[traceback.FrameSummary]:
    return [*filter(_is_users, traceback.extract_tb(error.__traceback__))]


def _is_users(frame: traceback.FrameSummary) -> bool:
    return not (frame.filename.startswith("<frozen") or is_installed(Path(frame.filename)))


def source_file(spec: str) -> Path | None:
    """The file that holds the function. A notebook has none."""
    place = spec.rpartition(":")[0]
    if not place.endswith(".py"):
        with suppress(ImportError, ValueError, AttributeError):
            place = find_spec(place).origin or ""  # type: ignore[union-attr]
    return Path(place) if Path(place).is_file() else None


def is_installed(file: Path) -> bool:
    """Whether it belongs to Python, a library or this package, and not to the user's own code."""
    standard = Path(ast.__file__).parent
    return bool({"site-packages", "dist-packages"} & {*file.parts}) or any(
        map(file.is_relative_to, (standard, _PACKAGE))
    )


def sources(file: Path) -> dict[Path, bytes]:
    """The contents of a file, and of the user's modules beside it that it imports, directly or not."""
    found, waiting = {}, [file.resolve()]
    root = next(folder for folder in waiting[0].parents if not (folder / "__init__.py").exists())
    while waiting:
        if (path := waiting.pop()) not in found:
            found[path] = path.read_bytes()
            if not is_installed(path):
                waiting += [each for each in _imported(path, found[path], root) if not is_installed(each)]
    return found


def _imported(file: Path, source: bytes, root: Path) -> Iterator[Path]:
    with suppress(SyntaxError, ValueError):  # running the file reports it
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import | ast.ImportFrom):
                level, package = getattr(node, "level", 0), getattr(node, "module", None) or ""
                for folder in file.parents[level - 1 : level] if level else (file.parent, root):
                    for alias in node.names:
                        path = folder
                        for part in filter(None, f"{package}.{alias.name}".split(".")):
                            path /= part
                            yield from filter(Path.is_file, (path.with_suffix(".py"), path / "__init__.py"))


def _module(path: Path) -> ModuleType:
    """A file runs once, so that its functions share their state and can be pickled. It runs again once edited."""
    path, now = path.resolve(), sources(path)
    before, module = _loaded.get(path, ({}, None))
    if module and before == now:
        return module
    for name, imported in list(sys.modules.items()) if module else ():
        if name != "__main__" and Path(vars(imported).get("__file__") or "") in before:
            del sys.modules[name]
    tag = hashlib.sha256(bytes(path)).hexdigest()[:8]  # two folders may each hold a rewards.py
    spec: Any = spec_from_file_location(f"rlhf_reward_{path.stem}_{tag}", path)
    module = sys.modules[spec.name] = module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # it may import its neighbours, as a script could
    # Not through the loader, whose cache misses an edit of the same size within a second.
    exec(compile(now[path], path, "exec"), vars(module))
    _loaded[path] = now, module
    return module
