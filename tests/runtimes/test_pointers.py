"""Compiled code that reads and writes tensors by their addresses, and memory that an op only overwrites."""

import importlib.util
import json
import subprocess
import sysconfig

import pytest
from harness import PRELUDE, assert_blamed, gaps, script, watch

# Both a plain library and an extension module, whose function has the signature that pybind11 would write.
SOURCE = r"""
#include <Python.h>
#include <math.h>
#include <pthread.h>
int count_positive(const float* x, long count) { int n = 0; while (count--) n += *x++ > 0; return n; }
void on_thread(void* (*work)(void*)) { pthread_t id; pthread_create(&id, 0, work, 0); pthread_join(id, 0); }
void root(const float* from, float* to, long count) { while (count--) *to++ = sqrtf(*from++); }
void descend(float* weight, const float* slope, long count) { while (count--) *weight++ -= *slope++; }
void root_of_table(float** table, long count) { root(table[0], table[1], count); }
static long ask(PyObject* tensor, const char* what) {
  PyObject* base = PyTuple_GetItem(Py_TYPE(tensor)->tp_mro, PyTuple_Size(Py_TYPE(tensor)->tp_mro) - 2);
  return PyLong_AsLong(PyObject_CallMethod(base, what, "O", tensor));
}
static PyObject* new_root(PyObject* module, PyObject* from) {
  PyObject* to = PyObject_CallMethod(from, "new_empty", "l", ask(from, "numel"));
  root((float*)ask(from, "data_ptr"), (float*)ask(to, "data_ptr"), ask(from, "numel"));
  return to;
}
static PyObject* by_address(PyObject* module, PyObject* arguments) {
  long from, to, count;
  if (!PyArg_ParseTuple(arguments, "lll", &from, &to, &count)) return NULL;
  root((float*)from, (float*)to, count);
  Py_RETURN_NONE;
}
static PyObject* descend_by_address(PyObject* module, PyObject* arguments) {
  long weight, slope, count;
  if (!PyArg_ParseTuple(arguments, "lll", &weight, &slope, &count)) return NULL;
  descend((float*)weight, (float*)slope, count);
  Py_RETURN_NONE;
}
static PyObject* any_positive(PyObject* self, PyObject* given) {
  if (PyList_Check(given)) return any_positive(self, PyList_GetItem(given, 0));
  if (PyObject_HasAttrString(given, "x")) return any_positive(self, PyObject_GetAttrString(given, "x"));
  return PyBool_FromLong(count_positive((float*)ask(given, "data_ptr"), 4));
}
static PyMethodDef untyped[] = {{"any_positive", any_positive, METH_O}, {NULL}};
static PyTypeObject reader = {PyVarObject_HEAD_INIT(NULL, 0) "linked.Reader", sizeof(PyObject),
                              .tp_methods = untyped, .tp_new = PyType_GenericNew};
static PyObject* call(PyObject* self, PyObject* given, PyObject* options) {
  return any_positive(self, PyTuple_GetItem(given, 0));
}
static int init(PyObject* self, PyObject* given, PyObject* options) {
  return PyTuple_Size(given) && !call(self, given, options) ? -1 : 0;
}
static PyObject* create(PyTypeObject* kind, PyObject* given, PyObject* options) {
  if (options) any_positive(NULL, PyDict_GetItemString(options, "first"));
  return PyType_GenericNew(kind, given, options);
}
static int set(PyObject* self, PyObject* given, void* unused) { return any_positive(self, given) ? 0 : -1; }
static PyGetSetDef setters[] = {{"limit", NULL, set}, {NULL}};
static PyNumberMethods numbers = {.nb_add = any_positive, .nb_matrix_multiply = new_root};
static PyMappingMethods items = {.mp_subscript = any_positive};
static PyTypeObject slotted = {PyVarObject_HEAD_INIT(NULL, 0) "Slotted", sizeof(PyObject), .tp_call = call,
                               .tp_init = init, .tp_new = create, .tp_as_number = &numbers,
                               .tp_getset = setters, .tp_as_mapping = &items,
                               .tp_flags = Py_TPFLAGS_BASETYPE};
static int add_reader(PyObject* module) {
  return PyModule_AddType(module, &reader) || PyModule_AddType(module, &slotted);
}
static PyModuleDef_Slot phases[] = {{Py_mod_exec, add_reader}, {0}};
static PyModuleDef linked = {PyModuleDef_HEAD_INIT, "linked", NULL, 0, untyped, phases};
PyMODINIT_FUNC PyInit_linked(void) { return PyModuleDef_Init(&linked); }
static PyMethodDef methods[] = {
    {"root", new_root, METH_O, "root(arg0: torch.Tensor) -> torch.Tensor\n"},
    {"by_address", by_address, METH_VARARGS},
    {"descend", descend_by_address, METH_VARARGS},
    {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "fused", NULL, -1, methods};
static PyObject* take(PyObject* module, PyObject* both) { return new_root(module, PyTuple_GetItem(both, 1)); }
static PyMethodDef method = {"take", take, METH_VARARGS, "take(self: Rooter, arg0: torch.Tensor)"};
PyMODINIT_FUNC PyInit_fused(void) {
  PyObject* module = PyModule_Create(&definition);
  PyObject* bound = PyInstanceMethod_New(PyCFunction_New(&method, NULL));
  PyObject* kind = PyObject_CallFunction((PyObject*)&PyType_Type, "s(){sO}", "Rooter", "take", bound);
  PyModule_AddObject(module, "Rooter", kind);
  return module;
}
"""
CALLS = {
    "ctypes": ("root", "y = torch.empty(4); library.root(pointer(x), pointer(y), 4)"),
    "ctypes, with an op among the arguments": (
        "root",
        "y = torch.ones(4); library.root(pointer(x), pointer(y), y.clone().numel())",
    ),
    "ctypes, by a table": (
        "root_of_table",
        "y = torch.empty(4); library.root_of_table((ctypes.c_void_p * 2)(x.data_ptr(), y.data_ptr()), 4)",
    ),
    "ctypes, beyond a view": ("root", "y = torch.empty(4); library.root(pointer(x[0]), pointer(y[0]), 4)"),
    "extension": ("root", "y = fused.root(x)"),
    "a slot": ("Slotted", "import linked; y = linked.Slotted() @ x"),
    "unhooked": ("foreign_call", "y = torch.empty(4); fused.by_address(address(x), y.data_ptr(), 4)"),
}


@pytest.fixture(scope="module")
def prelude(tmp_path_factory):
    library = tmp_path_factory.mktemp("fused") / "fused.so"
    include = f"-I{sysconfig.get_path('include')}"
    command = ["cc", "-x", "c", "-", "-shared", "-fPIC", include, "-o", library, "-lm"]
    subprocess.run(command, input=SOURCE, text=True, check=True)
    # The module `linked` has no signatures, but is linked to torch, as code that unpacks a tensor must be.
    folder = f"{importlib.util.find_spec('torch').submodule_search_locations[0]}/lib"
    command[-2:] = library.with_name("linked.so"), "-lm", "-Wl,--no-as-needed", f"-L{folder}", "-lc10"
    subprocess.run(command, input=SOURCE, text=True, check=True)
    return PRELUDE + (
        f"import ctypes, sys; sys.path.append('{library.parent}'); import fused\n"
        "library = ctypes.CDLL(fused.__file__)\n"
        "def address(tensor): return tensor.data_ptr()\n"
        "def pointer(tensor): return ctypes.c_void_p(tensor.data_ptr())\n"
    )


@pytest.mark.parametrize("mode", ["native", "python"])
@pytest.mark.parametrize("call", CALLS)
def test_a_call_is_blamed_for_what_it_makes_and_not_for_what_it_passes_on(call, mode, prelude):
    op, line = CALLS[call]
    path = script(
        f"x = torch.tensor([1.0, 4.0, -1.0, 9.0])\n{line}  # born\nprint(y.tolist())", prelude=prelude
    )
    assert_blamed(watch(path, mode), path, op=op, cause="domain-error")
    body = f"x = torch.tensor([2.0, 4.0, -1.0, 9.0]).log()  # born\n{line}\ndel x\nprint(y.sum().item())"
    path = script(body, prelude=prelude)
    assert_blamed(watch(path, mode), path, op="log", cause="log-of-negative")


CFFI = """
import cffi
ffi = cffi.FFI()
ffi.cdef("int count_positive(long, long); void root(long, long, long);")
other = ffi.dlopen(fused.__file__)
@torch.library.custom_op("plugin::isnan", mutates_args=())
def pick(x: torch.Tensor) -> torch.Tensor:
    return x.argmax()
"""
READS = {
    "ctypes": "x = NEW; print(library.count_positive(pointer(x), 4))",
    "cffi": "x = NEW; print(other.count_positive(x.data_ptr(), 4))",
    "an address in a variable": "x = NEW; at = x.data_ptr()\nprint(other.count_positive(at, 4))",
    "kept": "x = torch.ones(4); at = x.data_ptr()\nx.copy_(NEW)\nprint(other.count_positive(at, 4))",
    "wiped": "x = NEW; ctypes.memset(x.data_ptr(), 0, 16); print(x.tolist())",
    "truth values": "x = NEW > 0; print(library.count_positive(pointer(x), 1))",
    "a custom op": "print(pick(NEW).item())",
    "no signature": "import linked; print(linked.any_positive([NEW]))",
    "a method with none": "import linked; print(linked.Reader().any_positive(NEW))",
    "an attribute": "import linked, types; print(linked.any_positive(types.SimpleNamespace(x=NEW)))",
}


SLOTS = (
    "Slotted()(NEW)",
    "Slotted(NEW)",
    "Slotted(first=NEW)",
    "Slotted() + NEW",
    "Slotted()[NEW]",
    "Slotted().limit = NEW",
    "Slotted.__call__(Slotted(), NEW)",
    "Older()(NEW)",
    "type('Newer', (Slotted,), {})() + NEW",
)


def test_a_nan_that_a_slot_of_a_class_reads_is_a_warning(prelude):
    lines = "\n".join(f"    {use}" for use in SLOTS).replace("NEW", "torch.full([4], value).sqrt()")
    body = f"""
import whynan
from linked import Slotted
class Older(Slotted): pass
def use(value):
{lines}
for value in 1.0, -1.0:
    with whynan.watch() as run:
        use(value)
    print(run.verdict, len(run.findings))
"""
    stdout = watch(script(body, prelude=prelude), None)["stdout"]
    assert stdout.splitlines() == ["healthy 0", f"warning {len(SLOTS)}"]


@pytest.mark.parametrize("read", READS)
def test_a_nan_that_unknown_code_only_reads_is_a_warning(read, prelude):
    lines = [f"{line}  # born" if "NEW" in line else line for line in READS[read].split("\n")]
    body = CFFI + "\n".join(lines)
    path = script(body.replace("NEW", "torch.tensor([1.0, 4.0, -1.0, 9.0]).sqrt()"), prelude=prelude)
    assert "cannot see into" in assert_blamed(watch(path), path, "warning", op="sqrt")["harm"]
    placed = script(body.replace("NEW", "torch.tensor([1.0, math.nan, -math.inf, 9.0])"), prelude=prelude)
    assert watch(placed)["verdict"] == "healthy"


@pytest.mark.parametrize(
    ("take", "use"),
    [
        ("y = torch.empty(4); at = y.data_ptr()", "y.tolist()"),
        ("y = torch.ones(4); at = y.untyped_storage().data_ptr()", "y.argmax().item()"),
        ("y = torch.ones(4); at = y.data_ptr(); library.count_positive(pointer(y), 4)", "y[2].item()"),
        (
            "y = torch.ones(5 << 20); at = y.data_ptr(); library.root(pointer(x), pointer(y[0]), 1)",
            "y[2].item()",
        ),
    ],
)
def test_a_write_by_an_address_that_was_kept_is_found(take, use, prelude):
    body = f"{CFFI}x = torch.tensor([1.0, 4.0, X, 9.0])\n{take}  # born\n"
    body += f"source = torch._C.TensorBase.data_ptr(x)\nother.root(source, at, 4)\nprint({use})"
    path = script(body.replace("X", "-1.0"), prelude=prelude)
    assert_blamed(watch(path), path, op="foreign_call")
    assert watch(script(body.replace("X", "1.0"), prelude=prelude))["verdict"] == "healthy"


def test_a_function_that_was_imported_before_the_watch_is_hooked(prelude):
    body = """
        import json, whynan
        from fused import root, Rooter
        with whynan.watch() as run:
            root(-torch.ones(2)).tolist()
            Rooter().take(-torch.ones(2)).tolist()
        print(json.dumps([run.to_dict(), root is fused.root]))
    """
    report, is_restored = json.loads(watch(script(body, prelude=prelude), None)["stdout"])
    assert is_restored and [finding["op"] for finding in report["findings"]] == ["root", "external::take"]


@pytest.mark.parametrize(
    "held",
    [
        "import linked; held = [linked.any_positive]; del linked.any_positive; linked.again = held[0]",
        "import linked; held = [linked.Reader().any_positive]",
        # As torch.utils.cpp_extension.load does, which leaves it out of sys.modules.
        "import importlib.util as u; spec = u.find_spec('linked'); module = u.module_from_spec(spec)\n"
        "spec.loader.exec_module(module); held = [module.any_positive]",
    ],
    ids=["function", "method", "unlisted module"],
)
def test_a_function_that_was_held_before_the_watch_is_hooked(held, prelude):
    body = """
import pickle, whynan
def looks(): return repr(held[0]), held[0].__doc__, held[0].__module__, held[0].__class__
before = looks()
for number in 1.0, -1.0:
    with whynan.watch() as run:
        for _ in range(20):  # Python then calls a built-in function by a shorter way
            held[0](torch.ones(4))
        held[0](torch.full((4,), number).sqrt())
        assert looks() == before
    print(run.verdict, type(held[0]) is type(len))
"""
    assert watch(script(held + body, prelude=prelude), None)["stdout"] == "healthy True\nwarning True\n"


@pytest.mark.parametrize("mode", ["native", "python"])
def test_a_thread_that_a_library_starts_is_not_vouched_for(mode, prelude):
    body = """
        torch.ones(1).item()
        work = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: print(torch.tensor(X).sqrt().item()))
        library.on_thread(work)
    """
    report = watch(script(body.replace("X", "1.0"), prelude=prelude), mode)
    assert report["verdict"] == "unchecked" and "Python thread" in next(iter(gaps(report)))
    if mode == "native":
        assert watch(script(body.replace("X", "-1.0"), prelude=prelude))["findings"][0]["op"] == "sqrt"


def test_a_mask_and_a_placeholder_that_a_call_is_given_stay_what_they_were(prelude):
    body = """
        pool = torch.tensor([1.0, 4.0, 0.0, 0.0, -math.inf, math.nan])
        library.root(pointer(pool), ctypes.c_void_p(pool.data_ptr() + 8), 2)
        print(pool[:5].softmax(0).tolist(), pool[2:].nansum().isinf(), pool.data_ptr() == 0)
    """
    assert watch(script(body, prelude=prelude))["verdict"] == "healthy"


@pytest.mark.parametrize(
    "update",
    [
        "library.descend(pointer(weight.data), pointer(weight.grad), 4)",
        "fused.descend(*addresses, 4)",
    ],
)
def test_weights_that_an_optimizer_wrote_by_pointer_are_judged(update, prelude):
    body = f"""
        class Fused(torch.optim.Optimizer):
            def step(self):
                {update}
        weight = nn.Parameter(torch.ones(4))
        weight.grad = torch.zeros(4)
        addresses = weight.data_ptr(), weight.grad.data_ptr()
        optimizer = Fused([weight], {{}})
        for scale in 0.1, 0.1, 0.0:
            optimizer.zero_grad(set_to_none=False)
            (weight * scale).square().sum().sqrt().backward()  # born
            optimizer.step()
    """
    path = script(body, prelude=prelude)
    assert_blamed(watch(path), path, op="sqrt", phase="backward", step=2)


def test_an_extension_in_compiled_code_runs_as_before(prelude):
    body = """
        import warnings; warnings.simplefilter("ignore")
        @torch.compile(backend="eager")
        def model(x):
            y = fused.root(x - 2)  # born
            return y + (y.data_ptr() == 0)
        print(model(torch.tensor([3.0, 1.0])).tolist())
    """
    path = script(body, prelude=prelude)
    report = watch(path)
    assert report["stdout"] == "[1.0, nan]\n"
    assert_blamed(report, path, op="root")


# As the allocator would: memory from `empty` that holds infinities, which no op has written.
RECYCLED = """
def recycled(*shape):
    import ctypes
    tensor = torch.empty(*shape)  # allocated
    (ctypes.c_float * 4).from_address(torch._C.TensorBase.data_ptr(tensor))[:] = [math.inf] * 3 + [0]
    return tensor
@torch.library.custom_op("plugin::square", mutates_args=("out",))
def square(x: torch.Tensor, out: torch.Tensor, adds: bool) -> None:
    out.add_(x * x) if adds else out.copy_(x * x)
big = torch.full((2, 2), 1e30)
"""


@pytest.mark.parametrize("mode", ["native", "python"])
@pytest.mark.parametrize(
    ("op", "line"),
    [
        ("addmm", "y = torch.addmm(recycled(2, 2), big, big, beta=0)"),
        ("addmv", "y = recycled(4).addmv_(big.repeat(2, 1), big[0], beta=0)"),
        ("mul", "y = torch.mul(big, big, out=recycled(2, 2))"),
        ("plugin::square", "y = recycled(2, 2); square(big, y, False)"),
    ],
)
def test_memory_that_an_op_only_overwrites_is_no_source(op, line, mode):
    path = script(f"{RECYCLED}{line}  # born\nprint((y - y).sum().item())")
    assert_blamed(watch(path, mode), path, op=op, cause="overflow")


@pytest.mark.parametrize(
    "line", ["y = torch.addmm(recycled(2, 2), small, small)", "y = recycled(2, 2); square(small, y, True)"]
)
def test_memory_that_an_op_adds_to_is_a_source(line):
    body = (
        RECYCLED.replace("# allocated", "# born")
        + f"small = torch.ones(2, 2)\n{line}\nprint((y - y).sum().item())"
    )
    path = script(body)
    assert_blamed(watch(path), path, cause="uninitialised-memory")


def test_a_backward_by_hand_names_the_module_of_its_forward_call():
    path = script("""
        class Root(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x.sqrt())
            backward = staticmethod(lambda ctx, grad: grad / 0)  # born
        class Radius(nn.Module):
            def forward(self, x):
                return Root.apply(x.square())
        model = nn.Sequential(nn.Linear(2, 2), Radius())
        model(torch.ones(2)).sum().backward()
        torch.optim.SGD(model.parameters()).step()
    """)
    assert_blamed(watch(path), path, phase="backward", name="1")


# A root that is taken on the host, between two copies by the driver.
OFFLOADED = """
import ctypes
driver = ctypes.CDLL("libcuda.so.1")
down, up = driver.cuMemcpyDtoH_v2, driver.cuMemcpyHtoD_v2
down.argtypes = up.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]
np.seterr(all="ignore")
def root(x):
    host, y = np.empty(4, "float32"), torch.empty_like(x)
    down(host.ctypes.data, x.data_ptr(), 16)
    np.sqrt(host, host)
    up(y.data_ptr(), host.ctypes.data, 16)  # call
    return y
model = nn.Linear(4, 1).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(6):
    x = torch.tensor([2.0, 3.0, 4.0, LAST if step == 4 else 5.0]).cuda().log()  # log
    model(root(x)).sum().backward()
    optimizer.step()
"""


@pytest.mark.parametrize(
    ("last", "place", "op"), [("0.5", "call", "cuMemcpyHtoD_v2"), ("-1.0", "log", "log")]
)
def test_a_call_on_a_gpu_is_blamed_for_what_it_makes_alone(last, place, op):
    path = script(OFFLOADED.replace("LAST", last).replace(f"# {place}", "# born"))
    assert_blamed(watch(path, "gpu"), path, op=op, step=4)


@pytest.mark.parametrize(("adds", "cause"), [(False, "overflow"), (True, "uninitialised-memory")])
def test_a_custom_op_on_a_gpu_blames_recycled_memory_only_if_it_reads_it(adds, cause):
    path = script(f"""{RECYCLED}
x = torch.tensor([1.0, 2.0, 3.0, {1.0 if adds else 1e30}]).cuda()
torch.full((4,), math.inf, device="cuda")
y = torch.empty_like(x){"  # born" * adds}
square(x, y, {adds}){"  # born" * (not adds)}
print((y - y).sum().item())
""")
    assert_blamed(watch(path, "gpu"), path, cause=cause)


# The driver's copy, called in a way that no hook sees.
KEPT_ON_GPU = """
import cffi
ffi = cffi.FFI()
ffi.cdef("int cuMemcpyDtoH_v2(long, long, long);")
driver, host = ffi.dlopen("libcuda.so.1"), np.ones(4, "float32")
model = nn.Linear(4, 1).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
y = torch.ones(4).cuda()
at = TAKE
for step in range(6):
    model(torch.ones(4).cuda()).sum().backward()
    if step == 4:
        y.copy_(torch.full_like(y, X).sqrt())  # born
        driver.cuMemcpyDtoH_v2(host.ctypes.data, at, 16)
        print((host > 0).sum())
        y.fill_(1)
    optimizer.step()
"""


@pytest.mark.parametrize("take", ["y.data_ptr()", "y.untyped_storage().data_ptr()"])
def test_a_nan_that_passes_through_memory_on_a_gpu_whose_address_is_kept(take):
    body = KEPT_ON_GPU.replace("TAKE", take)
    path = script(body.replace("X", "-1.0"))
    assert_blamed(watch(path, "gpu"), path, "warning", op="sqrt")
    assert watch(script(body.replace("X", "1.0")), "gpu")["verdict"] == "healthy"
