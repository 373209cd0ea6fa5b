"""The hard cases as safetensors files, for an engine in any language, and the check of what it makes of them."""

import fnmatch
import json
from collections.abc import Iterator
from pathlib import Path
from tokenize import TokenError
from typing import NamedTuple

import ml_dtypes  # noqa: F401  (it teaches NumPy bfloat16)
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from refimpl.conformance.answers import OPS, PRECISIONS
from refimpl.conformance.cases import hard_cases
from refimpl.conformance.kernels.comparison import WrongOutput, compare, compare_bits, compare_ties
from refimpl.support.errors import KVFlashError
from refimpl.support.output_files import writing
from refimpl.support.tensor_file import tensor_file_kind

FORMAT, VERSION = "kvflash-vector", 1
VECTOR = tensor_file_kind("a vector", FORMAT)
OUTPUT_SUFFIXES = (".safetensors", ".npy", ".f32")


class Vector(NamedTuple):
    """What the check needs of one. It comes from the file, so that vectors stay valid when the cases change."""

    op: str
    about: str
    expected: np.ndarray
    tolerance: np.ndarray
    same_bits_as: str | None
    ties: tuple[int, ...]


class Verdict(NamedTuple):
    name: str
    passed: bool
    remark: str


def write_vectors(folder: Path) -> int:
    """Return how many. Only earlier vectors are ever overwritten."""
    files = {folder / f"{name}.safetensors": case for name, case in hard_cases().items()}
    with writing(folder):
        for path in files:
            VECTOR.refuse_others(path)
        (folder / "outputs").mkdir(parents=True, exist_ok=True)
        for path, case in files.items():
            expected = case.expected()
            tensors = {name: _as_tensor(value) for name, value in case.inputs.items()} | {"expected": expected}
            tensors |= {f"tolerance_{precision}": case.tolerance(expected, precision) for precision in PRECISIONS}
            metadata = {"format": FORMAT, "version": str(VERSION), "op": case.op, "about": case.about}
            metadata |= {"same_bits_as": case.same_bits_as or "", "ties": json.dumps(case.ties)}
            VECTOR.write(path, save(tensors, metadata))
    return len(files)


def check_outputs(
    folder: Path, outputs: Path, only: list[str], skip: list[str], precision: str, same_bits: bool
) -> Iterator[Verdict]:
    """A verdict for each vector whose name starts with a pattern in `only`, if any, and with none in `skip`."""
    vectors = _chosen(folder, only, skip, precision)
    paths = {name: [p for suffix in OUTPUT_SUFFIXES if (p := outputs / f"{name}{suffix}").exists()] for name in vectors}
    if not any(paths.values()):
        raise KVFlashError(f"{outputs} holds no outputs; write NAME{', NAME'.join(OUTPUT_SUFFIXES)} for each vector")
    results = {name: _read_output(found, vectors[name].expected) for name, found in paths.items() if found}

    for name, vector in vectors.items():
        try:
            if name not in results:
                raise WrongOutput("there is no output; leave it out with --only or --skip if that is meant")
            used = compare(vector.op, results[name], vector.expected, vector.tolerance)
            if same_bits:
                compare_ties(results[name], vector.ties)
                twin = vector.same_bits_as
                if twin in results and results[twin].shape == results[name].shape:
                    compare_bits(vector.op, results[name], results[twin], twin)
        except WrongOutput as wrong:
            yield Verdict(name, False, f"({vector.about}) {wrong}")
        else:
            yield Verdict(name, True, f"{used:.0%} of the tolerance" if vector.tolerance.any() else "exact")


def _as_tensor(value: np.ndarray | float) -> np.ndarray:
    if isinstance(value, np.ndarray):
        return np.ascontiguousarray(value)
    return np.array([value], np.int32 if isinstance(value, int) else np.float32)


def _chosen(folder: Path, only: list[str], skip: list[str], precision: str) -> dict[str, Vector]:
    vectors = {path.stem: _read_vector(path, precision) for path in sorted(folder.glob("*.safetensors"))}
    if not vectors:
        raise KVFlashError(f"{folder} holds no vectors; make them with --write-vectors")
    matching = {pattern: set(fnmatch.filter(vectors, f"{pattern}*")) for pattern in ["", *only, *skip]}
    if unknown := [pattern for pattern, names in matching.items() if not names]:
        raise KVFlashError(f"no vector's name starts with {unknown[0]}; the ops are {', '.join(OPS)}")
    chosen = set().union(*(matching[pattern] for pattern in only or [""])).difference(*(matching[p] for p in skip))
    if not chosen:
        raise KVFlashError("--skip leaves no vector to check")
    return {name: vector for name, vector in vectors.items() if name in chosen}


def _read_vector(path: Path, precision: str) -> Vector:
    metadata, tensors = _read(path)
    if metadata.get("format") != FORMAT:
        raise KVFlashError(f"{path} is not a vector; give the folder of vectors first, and keep outputs in another")
    if metadata.get("version") != str(VERSION):
        raise KVFlashError(f"{path} has format version {metadata.get('version')}; this kvflash reads up to {VERSION}")
    try:
        op, expected, tolerance = metadata["op"], tensors["expected"], tensors[f"tolerance_{precision}"]
        ties = tuple(range(expected.size)[index] for index in json.loads(metadata["ties"]))
        if expected.shape != tolerance.shape or expected.ndim != len(OPS[op].axes) or not expected.size:
            raise ValueError("the shapes do not fit")
        return Vector(op, metadata["about"], expected, tolerance, metadata["same_bits_as"] or None, ties)
    except (KeyError, ValueError, TypeError, IndexError) as error:
        raise KVFlashError(f"the vector {path} is damaged ({error!r}); write the vectors again") from error


def _read(path: Path) -> tuple[dict[str, str], dict[str, np.ndarray]]:
    try:
        with safe_open(path, "np") as file:
            return file.metadata() or {}, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, OSError, TypeError, AttributeError) as error:
        raise KVFlashError(f"cannot read {path} as safetensors: {error}") from error


def _read_output(paths: list[Path], expected: np.ndarray) -> np.ndarray:
    path, *others = paths
    if others:
        raise KVFlashError(f"both {path} and {others[0].name} exist; remove the one that is stale")
    try:
        if path.suffix == ".npy":
            return np.lib.format.open_memmap(path, mode="r").astype(np.float64, casting="same_kind")
        if path.suffix == ".f32":
            if (size := path.stat().st_size) != 4 * expected.size:
                raise ValueError(f"it has {size:,} bytes, and float32 {list(expected.shape)} has {4 * expected.size:,}")
            return np.fromfile(path, "<f4").reshape(expected.shape)
        _, tensors = _read(path)
        if "output" not in tensors and len(tensors) != 1:
            raise ValueError('it needs a tensor named "output"')
        return tensors["output" if "output" in tensors else next(iter(tensors))].astype(np.float64)
    except (OSError, ValueError, TypeError, EOFError, SyntaxError, TokenError, OverflowError) as error:
        raise KVFlashError(f"cannot read the output {path}: {error}") from error
