"""What the tests in this folder share: the tiny checkpoints, copies of them to spoil, and the published configs."""

import json
import math
import re
import shutil
from pathlib import Path

import ml_dtypes  # noqa: F401  (lets safetensors read bfloat16)
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from refimpl.bench.engine.parity import Trace, compare, trace_kvflash

FIXTURES = Path(__file__).parent / "fixtures" / "models"
VARIANTS = sorted(folder.name for folder in FIXTURES.iterdir())
TOLERANCE = 1e-3

PUBLISHED = Path(__file__).parents[2] / "shared" / "checkpoints"
needs_published = pytest.mark.skipif(
    not PUBLISHED.is_dir(), reason="the published configs are other people's files, and ../shared/checkpoints is absent"
)


def expected(variant):
    """The ids, and what transformers made of them."""
    with np.load(FIXTURES / variant / "expected.npz") as arrays:
        return arrays["ids"].tolist(), Trace(arrays["layers"], arrays["logits"])


def failure_of(model, variant):
    """None if the model computes what transformers did for the variant, or else where it first goes wrong."""
    ids, theirs = expected(variant)
    return compare(trace_kvflash(model, ids), theirs, TOLERANCE).failure


def copy_of(variant, tmp_path, **changes):
    """A fixture that may be spoiled, with these of its text settings changed."""
    folder = shutil.copytree(FIXTURES / variant, tmp_path / variant)
    edit_config(folder, lambda config: config.get("text_config", config).update(changes))
    return folder


def edit_config(folder, edit):
    config = json.loads((folder / "config.json").read_text())
    edit(config)
    (folder / "config.json").write_text(json.dumps(config))


def edit_tensors(folder, edit):
    """Replace the shards by one file, holding what `edit` makes of their tensors."""
    tensors = {}
    for shard in folder.glob("*.safetensors"):
        tensors |= {name: tensor.copy() for name, tensor in load_file(shard).items()}
        shard.unlink()
    (folder / "model.safetensors.index.json").unlink(missing_ok=True)
    save_file(edit(tensors), folder / "model.safetensors")


def published_copy(name, tmp_path):
    folder = shutil.copytree(PUBLISHED / name, tmp_path / name, copy_function=shutil.copyfile)
    folder.chmod(0o700)
    # Laguna's config comes from a 4-bit export.
    edit_config(folder, lambda config: config.update(quantization=None, quantization_config=None))
    return folder


def published_tensors(name):
    """From tensors.txt: {name: (dtype, shape)} of all the stored text tensors, and the names of the unused ones."""
    tensors, unused = {}, set()
    for line in (PUBLISHED / name / "tensors.txt").read_text().splitlines():
        if line.startswith(("#", "skip ")):
            continue
        pattern, dtype, shape, *notes = line.split()
        for layer in _numbers("layer", line):
            for expert in _numbers("expert", line):
                tensor = pattern.format(layer=layer, expert=expert)
                tensors[tensor] = (dtype, json.loads(shape))
                if "unused" in notes:
                    unused.add(tensor)
    return tensors, unused


def _numbers(key, line):
    match = re.search(rf" {key}=(\S+)", line)
    spans = [span.split("-") for span in (match[1] if match else "0").split(",")]
    return [number for span in spans for number in range(int(span[0]), int(span[-1]) + 1)]


def write_hollow_weights(folder, tensors):
    """A full-size model.safetensors of zeros, which as a sparse file takes no room. {name: (dtype, shape)}."""
    header, size = {}, 0
    for name, (dtype, shape) in tensors.items():
        start, size = size, size + math.prod(shape) * (4 if dtype == "F32" else 2)
        header[name] = {"dtype": dtype, "shape": list(shape), "data_offsets": [start, size]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + size)
