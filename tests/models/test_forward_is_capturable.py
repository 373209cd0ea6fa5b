"""A forward pass must fit in one CUDA graph. Here, without a GPU, it runs on arrays that allow nothing else."""

import numpy as np
import pytest
from checkpoint_tools import FIXTURES, TOLERANCE, VARIANTS, expected

from refimpl import load_model, ops
from refimpl.cache.model_cache import ModelCache
from refimpl.device import CpuDevice
from refimpl.sequence import settings_for


class Opaque:
    """An array whose values the host cannot read. It can be added, multiplied, reshaped and sliced."""

    __array_ufunc__ = None

    def __init__(self, values):
        assert values.dtype != np.float64
        self.values, self.shape, self.dtype = values, values.shape, values.dtype

    def __array__(self, *args, **kwargs):
        raise TypeError("a device array was read on the host")

    __bool__ = __array__

    def __len__(self):
        return len(self.values)

    def __add__(self, other):
        return Opaque(self.values + unwrap(other))

    def __mul__(self, other):
        return Opaque(self.values * unwrap(other))

    def __getitem__(self, index):
        assert all(isinstance(part, int | slice) for part in index)
        return Opaque(self.values[index])

    def reshape(self, *shape):
        return Opaque(self.values.reshape(*shape))


def unwrap(value):
    assert not isinstance(value, np.ndarray | np.generic), "a host array reached the device"
    return value.values if isinstance(value, Opaque) else value


def wrap(value):
    if isinstance(value, tuple):
        return tuple(map(wrap, value))
    return Opaque(value) if isinstance(value, np.ndarray) else value


class OpaqueView:
    """The ops or a cache, taking and giving opaque arrays."""

    def __init__(self, inner):
        self._inner = inner

    def __getattr__(self, name):
        member = getattr(self._inner, name)
        return (lambda *args: wrap(member(*map(unwrap, args)))) if callable(member) else wrap(member)


class OpaqueDevice(CpuDevice):
    ops = OpaqueView(ops)

    def upload(self, array):
        return Opaque(array)

    def upload_stack(self, matrices):
        return Opaque(np.stack(matrices))


@pytest.mark.parametrize("variant", VARIANTS)
def test_forward_neither_reads_nor_uploads(variant, monkeypatch):
    monkeypatch.setattr("refimpl.models.load.open_device", lambda *_: OpaqueDevice())
    model = load_model(FIXTURES / variant)
    monkeypatch.setattr(OpaqueDevice, "upload", None)
    ids, theirs = expected(variant)
    cache = ModelCache(CpuDevice(), model.layout, settings_for(model, None, "f32", 64))
    cache.begin_batch(ids[:20])
    logits = model.logits(model.forward(Opaque(cache.ids), OpaqueView(cache)))
    assert np.abs(logits.values - theirs.logits[:20]).max() <= TOLERANCE
