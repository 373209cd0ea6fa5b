"""The vectors, as a program that has only the files would use them."""

import inspect
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from adapters import OURS
from safetensors.numpy import load_file, save_file

from refimpl.conformance.answers import OPS
from refimpl.conformance.kernels.vectors import write_vectors

SAMPLES = Path(__file__).parent / "samples"


def solve(vectors, outputs):
    outputs.mkdir(exist_ok=True)
    for path in vectors.glob("*.safetensors"):
        op, tensors = path.stem.partition("-")[0], load_file(path)
        inputs = [tensors[name] for name in inspect.signature(OPS[op].answer).parameters]
        if op == "attention":
            inputs[-2:] = [number.item() for number in inputs[-2:]]
        output = OURS[op](*inputs)
        save_file({"output": np.ascontiguousarray(inputs[0] if output is None else output)}, outputs / path.name)


@pytest.fixture(scope="module")
def vectors(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vectors")
    write_vectors(folder)
    solve(folder, folder / "outputs")
    return folder


@pytest.fixture
def outputs(vectors, tmp_path):
    return shutil.copytree(vectors / "outputs", tmp_path / "outputs")


def test_right_outputs_pass(kvflash, vectors):
    status, out, _ = kvflash("check", vectors)
    assert status == 0 and out.endswith("44 of 44 are right\n")
    assert load_file(vectors / "attention-nan.safetensors")["expected"].dtype == np.float64


@pytest.mark.parametrize("error", [0.01, np.nan, np.inf])
def test_the_worst_element_is_located(kvflash, vectors, outputs, error):
    output = load_file(outputs / "attention-causal.safetensors")["output"]
    output[7, 4, 33] += error
    output[0, 0, 0] += 0.001
    save_file({"output": output}, outputs / "attention-causal.safetensors")
    status, out, _ = kvflash("check", vectors, outputs)
    (wrong,) = [line for line in out.splitlines() if line.startswith("WRONG")]
    assert status == 1 and "attention-causal" in wrong and "token 7, head 4, dim 33" in wrong


def test_a_missing_output_fails_unless_it_is_left_out(kvflash, vectors, outputs):
    (outputs / "q4_0-ties.safetensors").unlink()
    assert kvflash("check", vectors, outputs)[0] == 1
    assert kvflash("check", vectors, outputs, "--only", "attention", "q8_0")[0] == 0
    assert kvflash("check", vectors, outputs, "--skip", "q4_0-ties")[0] == 0


def test_the_last_bits_may_not_depend_on_placement(kvflash, vectors, outputs):
    output = load_file(outputs / "attention-shuffled.safetensors")["output"]
    save_file({"output": np.nextafter(output, 9)}, outputs / "attention-shuffled.safetensors")
    assert "last bits" in kvflash("check", vectors, outputs)[1]
    assert kvflash("check", vectors, outputs, "--no-same-bits")[0] == 0


def test_other_files_and_types(kvflash, vectors, tmp_path):
    def right(name):
        return load_file(vectors / f"hadamard-{name}.safetensors")["expected"]

    np.save(tmp_path / "hadamard-plain.npy", right("plain"))
    right("identity").astype("<f4").tofile(tmp_path / "hadamard-identity.f32")
    save_file({"y": right("outlier").astype(ml_dtypes.bfloat16)}, tmp_path / "hadamard-outlier.safetensors")
    assert kvflash("check", vectors, tmp_path, "--only", "hadamard")[1].endswith("2 of 3 are right\n")
    assert kvflash("check", vectors, tmp_path, "--only", "hadamard", "--precision", "bf16")[0] == 0


@pytest.mark.parametrize("suffix", [".safetensors", ".npy", ".f32"])
@pytest.mark.parametrize(
    "content", [b"", b"\x93NUMPY\x01\x00 and so on", b"PK\x03\x04", b'\x93NUMPY\x01\x00\x0f\x00{"descr": ((  \n']
)
def test_an_unreadable_output_gives_status_2(kvflash, vectors, tmp_path, suffix, content):
    (tmp_path / f"q8_0-plain{suffix}").write_bytes(content)
    status, _, err = kvflash("check", vectors, tmp_path)
    assert status == 2 and f"q8_0-plain{suffix}" in err and err.count("\n") == 1


def test_what_checks_nothing_is_refused(kvflash, vectors, outputs, tmp_path):
    for arguments, words in [
        ([vectors, tmp_path], "no outputs"),
        ([tmp_path], "no vectors"),
        ([outputs], "not a vector"),
        ([vectors, "--only", "softmax"], "softmax"),
        (["--write-vectors", outputs], "is not a vector"),
        ([vectors, "--skip", "*"], "no vector"),
        ([], "give either"),
    ]:
        status, _, err = kvflash("check", *arguments)
        assert status == 2 and words in err


def test_a_vector_of_version_1_is_checked(kvflash, tmp_path):
    solve(SAMPLES / "vectors-v1", tmp_path)
    assert kvflash("check", SAMPLES / "vectors-v1", tmp_path)[:2] == (0, "ok    q4_0-ties: exact\n1 of 1 are right\n")
