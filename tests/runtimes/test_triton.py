"""Triton kernels, on a real GPU or the simulated one."""

import pytest
from harness import PRELUDE, assert_as_labelled, assert_blamed, labels, script, watch
from whynan._torch.kernels.triton_ir import READ, WRITE, accesses_of

TRITON = PRELUDE + "import triton, triton.language as tl; from triton.language.extra.libdevice import rsqrt\n"
# One function, so that it is compiled as few times as may be.
KERNELS = """
@triton.jit
def entropy(p):
    return -p * tl.log(p)  # entropy

@triton.autotune([triton.Config({}, num_warps=1), triton.Config({}, num_warps=2)], key=[])
@triton.jit
def rows(source, target, count, FORM: tl.constexpr):
    at = tl.program_id(0) * 4 + tl.arange(0, 4)
    x = tl.load(source + at, at < count, other=0)
    if FORM == "entropy":
        y = entropy(x)
    elif FORM == "root":
        y = rsqrt(x)  # root
    elif FORM == "softmax":
        scores = tl.where(x > 0, x, -float("inf"))
        powers = tl.exp(scores - tl.max(scores))  # softmax
        y = powers / tl.sum(powers)
    elif FORM == "square":
        wide = x.to(tl.float32)
        y = (wide * wide * tl.sigmoid(wide)).to(x.dtype)  # square
    elif FORM == "step":
        y = tl.where(x > 0, 1, 0)
    elif FORM == "add":
        y = x + tl.load(target + at, at < count)
    else:
        y = x
    tl.store(target + at, y, at < count)

def apply(form, x, count=None, y=None):
    y = torch.empty_like(x) if y is None else y
    rows[(2,)](x, y, count or x.numel(), form)  # launch
    return y

def cuda(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype).cuda()
"""
# The next tensor of up to 512 bytes gets this memory.
RECYCLE = "torch.full((8,), math.nan, device='cuda')\n"


def program(body):
    return script(KERNELS + body, prelude=TRITON)


def line_of(path, comment):
    return 1 + next(
        at for at, line in enumerate(path.read_text().splitlines()) if line.endswith(f"# {comment}")
    )


@pytest.mark.parametrize(
    ("form", "values", "op", "cause"),
    [
        ("entropy", "0.5, 0.5, 0.25, 0.75, 1.0, 0.0", "log", "log-of-zero"),
        ("root", "1.0, 4.0, 9.0, 1.0, -1.0, 2.0", "rsqrt", "sqrt-of-negative"),
        ("softmax", "1.0, 2.0, 3.0, 4.0, -1.0, -2.0", "sub", "mask-turned-nan"),
        # The exponential in the sigmoid overflows too, and does no harm.
        ("square", "-200, 2, 3, 4, 300, 1, dtype=torch.half", "cast", "cast-overflow"),
        ("square", "-200, 2, 3, 4, 1e30, 1, dtype=torch.bfloat16", "mul", "overflow"),
    ],
)
def test_a_birth_inside_a_kernel_names_its_line(form, values, op, cause):
    path = program(f"x = cuda({values})\n{RECYCLE}y = apply('{form}', x)\nprint((y - y).sum().item())")
    finding = watch(path, "gpu")["findings"][0]
    assert (finding["stack"][0]["line"], finding["op"], finding["cause"]) == (line_of(path, form), op, cause)
    assert line_of(path, "launch") in [frame["line"] for frame in finding["stack"]]


def test_a_birth_in_a_step_that_is_not_replayed_names_its_line_too():
    # The infinity raises an alarm, after which each op is watched as it runs.
    path = program("cuda(0.0).log().tolist()\nprint(apply('root', cuda(1, 4, 9, 1, -1, 2)).tolist())")
    assert watch(path, "gpu")["findings"][0]["stack"][0]["line"] == line_of(path, "root")


@pytest.mark.parametrize(
    "body",
    [
        "print(apply('root', x).tolist())",
        # Given as the first elements of their storages.
        "y = torch.empty(6, device='cuda'); apply('copy', x[0], 6, y[0]); print(y[4:].tolist())",
        # The kernel writes only the first part, and the NaN stays in the rest.
        "print(apply('copy', cuda(1, 2, 3), y=x).tolist())",
    ],
)
def test_a_value_that_a_kernel_passes_on_keeps_its_origin(body):
    path = program(f"x = cuda(2, 3, 4, 5, -1, 6).log()  # born\n{RECYCLE}{body}")
    assert_blamed(watch(path, "gpu"), path, op="log")


@pytest.mark.parametrize("call", ["apply('add', x, y=y)", "apply('copy', x, 3, y)"])
def test_memory_that_a_kernel_reads_or_leaves_unwritten_is_blamed(call):
    path = program(
        f"x = cuda(1, 2, 3, 4, 5, 6)\n{RECYCLE}y = torch.empty_like(x)  # born\nprint({call}.sum().item())"
    )
    assert_blamed(watch(path, "gpu"), path, cause="uninitialised-memory")


@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_a_nan_that_a_kernel_turns_into_a_decision_is_a_warning(dtype):
    body = f"""
for last in 1, 1, LAST:
    x = cuda(2, 3, 4, 5, 6, last).sqrt()  # born
    y = apply("step", x, y=torch.empty(6, dtype=torch.{dtype}, device="cuda"))
    del x
    print(y.tolist())
"""
    path = program(body.replace("LAST", "-1"))
    assert_blamed(watch(path, "gpu"), path, "warning", op="sqrt")
    assert watch(program(body.replace("LAST", "1")), "gpu")["verdict"] == "healthy"


def test_the_program_does_not_notice_the_op():
    path = program("""

from torch.utils._python_dispatch import TorchDispatchMode
seen = []
class Ops(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        seen.append(str(op))
        return op(*args, **(kwargs or {}))
x, y = cuda(1, 2, 3, 4).requires_grad_(), cuda(0, 0, 0, 0).requires_grad_()
apply("copy", x, y=y)
with Ops():
    apply("copy", x, y=y)
print(seen, y._version, y.grad_fn, y.tolist())
try:
    apply("copy", x, y=torch.zeros(4))
except ValueError as error:
    import traceback
    print(error, [frame.name for frame in traceback.extract_tb(error.__traceback__)][:3])
""")
    report = watch(path, "gpu")
    assert report["verdict"] == "healthy"
    assert report["stdout"] == watch(path, "gpu unwatched")["stdout"]
    assert report["stdout"].startswith("[] 0 None [1.0, 2.0, 3.0, 4.0]\n")


def test_pointers_are_followed_through_loops_and_branches():
    text = """
    tt.func public @k(%a: !tt.ptr<f32>, %n: i32, %b: !tt.ptr<f32>, %c: !tt.ptr<f32>, %d: !tt.ptr<f32>) {
      %r:2 = scf.for %i = %n to %n step %n iter_args(%p = %a, %q = %b) -> (!tt.ptr<f32>, !tt.ptr<f32>) : i32 {
        %x = tt.load %p : !tt.ptr<f32>
        %next = tt.addptr %p, %n : !tt.ptr<f32>, i32
        scf.yield %next, %q : !tt.ptr<f32>, !tt.ptr<f32>
      }
      %0 = scf.if %true -> (!tt.ptr<f32>) {
        scf.yield %r#1 : !tt.ptr<f32>
      } else {
        scf.yield %c : !tt.ptr<f32>
      }
      tt.store %0, %zero : !tt.ptr<f32>
      %1 = tt.atomic_rmw fadd, acq_rel, gpu, %d, %zero : (!tt.ptr<f32>, f32) -> f32
      tt.return
    }
    """
    assert accesses_of(text) == ([READ, WRITE, WRITE, READ | WRITE], True, False)
    from_table = "%2 = tt.load %a : !tt.ptr<i64>\n%3 = tt.int_to_ptr %2 : i64 -> !tt.ptr<f32>\ntt.return"
    assert not accesses_of(text.replace("tt.return", from_table)).is_repeatable


# `watch` covers no spawned process.
@pytest.mark.parametrize(
    ("path", "label"), [case for case in labels("zoo/gpu") if "spawn" not in case.values[0].read_text()]
)
def test_programs_with_fused_kernels_are_judged_as_labelled(path, label):
    report = watch(path, "gpu")
    found = report["findings"][0] if report["findings"] else {}
    # Some labels leave the op, and so the cause, to the debugger.
    is_open = not label["op"]
    assert_as_labelled(report, path, {**label, "op": found.get("op"), "cause": None} if is_open else label)
    assert all(name in found["name"] for name in label.get("names", []))
