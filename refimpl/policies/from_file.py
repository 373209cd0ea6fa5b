"""A policy that its author keeps in a file of their own, named as "file.py:Class"."""

import importlib.util
import sys
import traceback
from pathlib import Path

from refimpl.errors import KVFlashError


def policy_from_file(name: str) -> object:
    """Run the file, as `import` would, and call the class with no arguments."""
    file, _, class_name = name.rpartition(":")
    path = Path(file).expanduser()
    spec = importlib.util.spec_from_file_location(f"kvflash_policy_{path.stem}", path)
    if spec is None or spec.loader is None or not class_name:
        raise KVFlashError(f"a policy in a file is named as file.py:Class, not {name!r}")
    if not path.is_file():
        raise KVFlashError(f"there is no policy file {file}")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)  # dataclasses look for it there
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise KVFlashError(f"the policy file {file} raised {described(error, spec.origin)}") from error

    kind = getattr(module, class_name, None)
    if not isinstance(kind, type):
        own = [key for key, value in vars(module).items() if isinstance(value, type) and value.__module__ == spec.name]
        raise KVFlashError(f"{file} has no class {class_name}; it defines {', '.join(own) or 'none'}")
    try:
        return kind()
    except Exception as error:
        raise KVFlashError(f"{class_name}() raised {described(error, spec.origin)}") from error


def described(error: Exception, file: str | None) -> str:
    """An error in one line, with the line of the author's file that it came through last."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    return f"{type(error).__name__}: {error}" + (f" ({Path(file).name}, line {lines[-1]})" if file and lines else "")
