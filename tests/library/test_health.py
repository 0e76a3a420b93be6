import array
import ctypes
import math
import os
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import whynan

FLOAT8 = ["e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu", "e4m3", "e3m4", "e4m3b11fnuz"]
NARROW = ["float16", "bfloat16", *(f"float8_{name}" for name in FLOAT8)]
INTEGERS = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
DTYPES = ["float64", "float32", *NARROW, *INTEGERS, "bool", "complex64", "complex128"]

quick = settings(derandomize=True, database=None, deadline=None, max_examples=300)


def dtype_named(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def random_patterns(name, count, seed=0):
    dtype = dtype_named(name)
    return (
        np.random.default_rng(seed)
        .integers(2 if name == "bool" else 256, size=count * dtype.itemsize, dtype=np.uint8)
        .view(dtype)
    )


@np.errstate(all="ignore")
def assert_describes(health, x):
    x = np.ravel(x)
    if x.dtype.kind == "c":
        x = np.concatenate([x.real, x.imag])
    integers = x.dtype.kind in "iub"
    values = (x if integers else x.astype(np.float64)).astype(np.longdouble)
    finite = values[np.isfinite(values)]
    smallest_normal = 1 if integers else float(ml_dtypes.finfo(x.dtype).smallest_normal)
    expected = {
        "count": values.size,
        "nan": np.isnan(values).sum(),
        "neg_inf": (values == -np.inf).sum(),
        "pos_inf": (values == np.inf).sum(),
        "negative": (finite < 0).sum(),
        "zero": (finite == 0).sum(),
        "positive": (finite > 0).sum(),
        "subnormal": ((finite != 0) & (abs(finite) < smallest_normal)).sum(),
        "min": int(x.min()) if integers and x.size else finite.min(initial=np.inf),
        "max": int(x.max()) if integers and x.size else finite.max(initial=-np.inf),
    }
    assert {field: getattr(health, field) for field in expected} == expected
    if finite.size == 0:
        assert math.isnan(health.mean) and math.isnan(health.variance)
        return
    tolerance = 1e-8 if values.size <= 65536 else 1e-6
    mean, variance = finite.mean(), (finite - finite[0]).var()
    assert abs(health.mean - mean) <= tolerance * (abs(mean) + np.sqrt(variance)) + 5e-324
    assert health.variance == pytest.approx(float(variance), rel=tolerance, abs=5e-324)


class OnlyDLPack:
    def __init__(self, x):
        self.__dlpack__ = x.__dlpack__
        self.__dlpack_device__ = x.__dlpack_device__


@st.composite
def views(draw):
    shape = draw(st.lists(st.sampled_from([0, 1, 2, 3, 5, 9, 40]), max_size=3))
    x = random_patterns(draw(st.sampled_from(DTYPES)), math.prod(shape), draw(st.integers(0, 999))).reshape(
        shape
    )
    steps = (slice(None, None, draw(st.sampled_from([1, 1, -1, 2, -3]))) for _ in shape)
    x = x[(*steps, ...)].transpose(draw(st.permutations(range(len(shape)))))
    return np.broadcast_to(x, (3, *x.shape)) if draw(st.booleans()) else x


@quick
@given(views())
def test_any_view_of_any_type(x):
    assert_describes(whynan.health(x), x)


@quick
@given(st.lists(st.floats(width=32), min_size=1, max_size=20), st.sampled_from([1, 70_000]))
def test_awkward_values(values, length):
    x = np.resize(np.float32(values), max(length, len(values)))
    assert_describes(whynan.health(x), x)


@pytest.mark.parametrize("name", NARROW)
def test_every_pattern_of_a_narrow_float(name):
    size = dtype_named(name).itemsize
    x = np.arange(256**size, dtype=f"u{size}").view(dtype_named(name))
    for part in (
        x,
        np.resize(x, 1 << 17),
        *(x[i : i + 1] for i in range(0, x.size, 1 if size == 1 else 257)),
    ):
        assert_describes(whynan.health(part), part)


@pytest.mark.parametrize("threads", [None, 1, 2, np.int64(3), 10**30])
def test_threads(threads):
    x = (1e6 + np.random.default_rng(0).standard_normal(1_200_000)).astype(np.float32)
    assert_describes(whynan.health(x, threads=threads), x)


def test_concurrent_callers():
    x = np.ones(1 << 21, np.float32)
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(whynan.health, [x] * 40)) == {whynan.health(x)}


@pytest.mark.parametrize("name", [name for name in DTYPES if hasattr(torch, name)])
def test_torch_and_dlpack(name):
    x = random_patterns(name, 600).reshape(20, 30)
    tensor = torch.from_numpy(x.view(np.uint8)).view(getattr(torch, name))
    assert_describes(whynan.health(tensor.T[2::3, 1:]), x.T[2::3, 1:])
    assert_describes(whynan.health(OnlyDLPack(tensor[1:, 3])), x[1:, 3])


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_torch_views_that_dlpack_refuses():
    z = torch.tensor([1 + 2j, complex(-3, math.inf), 5j], requires_grad=True)
    for tensor in (
        z,
        z.conj(),
        z.conj().imag,
        torch.nn.Parameter(torch.ones(2, 1)).expand(2, 5),
        z[:0],
        z[0],
    ):
        assert_describes(whynan.health(tensor), tensor.numpy(force=True))
    assert whynan.health(z.detach().to(torch.complex32).conj()) == whynan.health(z.conj())


def test_other_buffers():
    assert_describes(whynan.health(b"\x00\xff"), np.uint8([0, 255]))
    assert_describes(whynan.health(array.array("l", [-1, 7])), np.int64([-1, 7]))
    assert_describes(whynan.health((ctypes.c_double * 2)(0.5, -1)), np.float64([0.5, -1]))
    for scalar in (np.float32(2), ml_dtypes.bfloat16(-2)):
        assert_describes(whynan.health(scalar), scalar)


def test_unaligned_and_read_only():
    records = np.zeros(500, [("tag", "u1"), ("value", "f4")])
    records["value"] = np.arange(500)
    unaligned = np.frombuffer(b"\0" + records["value"].tobytes(), np.float32, offset=1)
    for x in (records["value"], unaligned):
        assert_describes(whynan.health(x), x)
    assert_describes(whynan.health(OnlyDLPack(np.broadcast_to(np.float32(1), 5))), np.ones(5))


def test_makes_no_copy():
    x = np.ones((2000, 2000), ml_dtypes.bfloat16).T[::2]
    tracemalloc.start()
    whynan.health(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000
    assert whynan.health(torch.ones(1).expand(2**40)).positive == 2**40


def test_repr():
    assert repr(whynan.health(np.int64([2**63 - 1]))) == (
        "Health(count=1, nan=0, neg_inf=0, pos_inf=0, negative=0, zero=0, positive=1, subnormal=0, "
        "min=9223372036854775807, max=9223372036854775807, mean=9.223372036854776e+18, variance=0.0)"
    )


@pytest.mark.parametrize(
    ("x", "reason"),
    [
        (np.ones(2, ">f4"), "big-endian"),
        (np.ones(2, np.longdouble), "not a supported"),
        (np.array(["a"]), "not a supported"),
        (np.array([None]), "not a supported"),
        (np.zeros(2, "i4,i4"), "not a supported"),
        (np.zeros(2, "datetime64[s]"), "ndarray"),
        (np.zeros(2, ml_dtypes.int4), "int4"),
        ([1.0], "list"),
        (None, "NoneType"),
        (torch.ones(2, device="meta"), "meta"),
        (torch.ones(2).to_sparse(), "Tensor"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsupported_input(x, reason):
    with pytest.raises(ValueError, match=reason):
        whynan.health(x)


@pytest.mark.parametrize("threads", [0, -1, 1.5, "2", True])
def test_bad_threads(threads):
    with pytest.raises(ValueError, match="threads"):
        whynan.health(b"", threads=threads)


def run_with_isa(name):
    script = "import sys, whynan; whynan.health(b'1'); "
    script += "print(whynan._core.instruction_set(), 'numpy' in sys.modules)"
    environment = {**os.environ, "WHYNAN_ISA": name}
    return subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)


def test_forced_instruction_set_and_no_numpy():
    assert run_with_isa("scalar").stdout == "scalar False\n"
    assert "ValueError: WHYNAN_ISA is 'mmx'" in run_with_isa("mmx").stderr
