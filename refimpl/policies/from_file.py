"""A policy that its author keeps in a file of their own, named as "file.py:Class" or "file.py:Class(window=4)"."""

import ast
import importlib.abc
import re
import sys
import traceback
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from refimpl.support.errors import KVFlashError


def parts_of(name: str) -> tuple[Path, str, str]:
    """The file, the class, and the arguments with their brackets."""
    if not (match := re.fullmatch(r"(.+?\.py):(\w+)(\(.*\))?", name, re.DOTALL)):
        raise KVFlashError(f"a policy in a file is named as file.py:Class or file.py:Class(name=value), not {name!r}")
    if not (path := Path(match[1]).expanduser()).is_file():
        raise KVFlashError(f"there is no policy file {match[1]}")
    return path, match[2], match[3] or "()"


def neighbours_of(path: Path) -> dict[str, list[Path]]:
    """The modules and packages beside a file that it imports, directly or through each other, with their files."""
    folder, found, unread = path.resolve().parent, dict[str, list[Path]](), [path]
    while unread:
        try:
            nodes = list(ast.walk(ast.parse(unread.pop().read_bytes())))
        except (SyntaxError, ValueError):
            continue  # importing it will say so
        names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module and not node.level]
        for name in {name.partition(".")[0] for name in names} - {"refimpl", "cuda_kernels", *found}:
            if files := [*folder.glob(f"{name}.py"), *sorted(folder.glob(f"{name}/**/*.py"))]:
                found[name] = files
                unread += files
    return found


def policy_from_file(name: str) -> object:
    """Run the file afresh, and the neighbours that it imports, and then call the class."""
    path, class_name, brackets = parts_of(name)
    (arguments, options), file = _literal_arguments(brackets), str(path)
    NeighbourFinder.serve(path)
    module = sys.modules[f"kvflash_policy_{path.stem}"] = ModuleType(f"kvflash_policy_{path.stem}")  # for dataclasses
    module.__file__, caching, sys.dont_write_bytecode = file, sys.dont_write_bytecode, True  # a .pyc can miss an edit
    try:
        exec(compile(path.read_bytes(), file, "exec"), vars(module))
    except Exception as error:
        raise KVFlashError(f"the policy file {file} raised {described(error, file)}") from error
    finally:
        sys.dont_write_bytecode = caching

    kind = getattr(module, class_name, None)
    if not isinstance(kind, type):
        own = [
            key
            for key, value in vars(module).items()
            if isinstance(value, type) and value.__module__ == module.__name__
        ]
        raise KVFlashError(f"{file} has no class {class_name}; it defines {', '.join(own) or 'none'}")
    try:
        return kind(*arguments, **options)
    except Exception as error:
        raise KVFlashError(f"{class_name}{brackets} raised {described(error, file)}") from error


def _literal_arguments(brackets: str) -> tuple[list[Any], dict[str, Any]]:
    """Parse the arguments in the brackets. They must be literals, so nothing is run."""
    try:
        call = ast.parse(f"policy{brackets}", mode="eval").body
        if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name):
            raise ValueError("more than one call")
        options = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
        return [ast.literal_eval(argument) for argument in call.args], options
    except (SyntaxError, ValueError, TypeError) as error:
        raise KVFlashError(
            f"a policy's arguments must be literals, as in (window=4, by='max'), not {brackets}"
        ) from error


class NeighbourFinder(importlib.abc.MetaPathFinder):
    """Lets a policy file import the modules beside it, also from inside its methods, without a change to `sys.path`."""

    def __init__(self) -> None:
        self._folders: dict[str, str] = {}  # by a module's name

    @classmethod
    def serve(cls, path: Path) -> None:
        """This file's neighbours are imported afresh. No module that the program itself had imported is replaced."""
        if not (finder := next((each for each in sys.meta_path if isinstance(each, cls)), None)):
            sys.meta_path.insert(0, finder := cls())
        names = {name for name in neighbours_of(path) if name in finder._folders or name not in sys.modules}
        for module in [module for module in sys.modules if module.partition(".")[0] in names]:
            del sys.modules[module]
        finder._folders |= dict.fromkeys(names, str(path.resolve().parent))
        importlib.invalidate_caches()

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:  # type: ignore[override]
        return PathFinder.find_spec(name, [self._folders[name]]) if name in self._folders else None


def described(error: Exception, file: str | None) -> str:
    """An error in one line, with the line of the author's file that it came through last."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    return f"{type(error).__name__}: {error}" + (f" ({Path(file).name}, line {lines[-1]})" if file and lines else "")
