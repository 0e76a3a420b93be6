"""Programs with odd sizes, layouts and lifetimes run as they do unwatched. `./dev sanitize` runs these."""

import pytest
from harness import assert_blamed, gaps, run, script, watch

PRELUDES = {
    "torch": "import os, threading, numpy as np, torch; torch.manual_seed(0)\n",
    "tensorflow": "import numpy as np, tensorflow as tf; v1 = tf.compat.v1\n",
    "jax": "import jax, jax.numpy as jnp, numpy as np\n",
    "onnxruntime": """import gc, numpy as np, onnx, onnxruntime as ort
def load(text):
    model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["" : 21]>' + text)
    return ort.InferenceSession(model.SerializeToString())
""",
}
TORCH_MODES = ["native", "sentinel", "deferred", "python"]


def unchanged(framework, body, modes=("native",), **options):
    """The program's path, and its report in the first mode."""
    path = script(body, prelude=PRELUDES[framework])
    expected = watch(path, None, framework=framework)["stdout"]
    assert expected
    reports = [watch(path, mode, framework=framework, **options) for mode in modes]
    assert [report["stdout"] for report in reports] == [expected] * len(modes)
    return path, reports[0]


def test_torch_storage_that_is_smaller_than_its_tensor():
    unchanged(
        "torch",
        """
        weight = torch.ones(3, requires_grad=True)
        for kept in 0, 4:
            x = torch.ones(1 << 18, 3)
            x.untyped_storage().resize_(kept)
            print(x.new_zeros(2), torch.ones_like(x).sum(), torch.full_like(x, torch.inf).max())
            print(x.new_full([3], torch.nan), x.new_ones(3) * weight)
            try:
                torch.add(x, weight[:2])
            except RuntimeError as error:
                print(error)
        """,
        TORCH_MODES,
    )


def test_torch_op_that_moves_its_input():
    path, report = unchanged(
        "torch",
        """
        memory = torch.full([1 << 12], -1.0).sqrt()  # born
        result = torch.add(memory, 1, out=memory[len(memory) :])
        print(result.shape)
        (result[:5] * torch.ones(5, requires_grad=True)).sum().backward()
        """,
        TORCH_MODES,
    )
    assert_blamed(report, path, op="sqrt")


def test_torch_op_that_frees_or_reshapes_its_input():
    _, report = unchanged(
        "torch",
        """
        library = torch.library.Library("odd", "DEF")
        changes = {
            "free": lambda x: x.untyped_storage().resize_(0),
            "replace": lambda x: x.set_(torch.zeros(2)),
            "grow": lambda x: x.resize_([2] * 20).zero_(),
        }
        for name, change in changes.items():
            for kind, schema in enumerate(["(Tensor x) -> Tensor", "(Tensor(a!) x) -> Tensor"]):
                library.define(f"{name}{kind}{schema}")
                library.impl(f"{name}{kind}", lambda x, change=change: (x.log(), change(x))[0], "CPU")
                for value in -1.0, torch.nan:
                    x = torch.full([4] * 7, value) * 1
                    print(getattr(torch.ops.odd, f"{name}{kind}")(x).isnan().sum())
        """,
        TORCH_MODES,
    )
    assert "inputs that lost their memory while their op ran" in gaps(report)


def test_torch_hook_that_offloads_an_input():
    unchanged(
        "torch",
        """
        weight = torch.full([1 << 12], -1.0, requires_grad=True)
        x = weight * 2
        def pack(saved):
            x.data = x.data.clone()
            return saved
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved):
            y = x.log()
        y.sum().backward()
        print(weight.grad.sum())
        """,
        TORCH_MODES,
    )


def test_torch_input_that_another_thread_overwrites_during_an_op():
    unchanged(
        "torch",
        """
        library = torch.library.Library("odd", "DEF")
        library.define("mul_(Tensor(a!) x, Tensor y) -> ()")
        def multiply(x, y):
            x.numpy()[:] = x.numpy() * y.numpy()
            other = threading.Thread(target=y.zero_)
            other.start()
            other.join()
        library.impl("mul_", multiply, "CPU")
        x = torch.tensor([-1.0, 1.0]).sqrt()
        torch.ops.odd.mul_(x, torch.tensor([1.0, -1.0]).log())
        print(x)
        """,
        TORCH_MODES,
    )


def test_torch_op_in_place_that_raises_leaves_nothing_behind():
    path, report = unchanged(
        "torch",
        """
        library = torch.library.Library("odd", "DEF")
        library.define("refuse_(Tensor(a!)[] xs) -> ()")
        library.impl("refuse_", lambda xs: {}["key"], "CPU")
        x = torch.ones(1 << 20) * -1
        try:
            torch.ops.odd.refuse_([torch.zeros(1).log() for _ in range(40)])
        except KeyError as error:
            print(error)
        x.sqrt_()  # born
        (x * torch.ones(1, requires_grad=True)).sum().backward()
        """,
        TORCH_MODES,
    )
    assert_blamed(report, path, op="sqrt")


def test_torch_ops_that_are_removed_and_defined_anew():
    unchanged(
        "torch",
        """
        x = torch.ones(3, requires_grad=True)
        for round, count in enumerate([12, 1, 30, 2] * 2):
            name = f"op{round}" if round < 4 else "same"
            with torch.library._scoped_library("odd", "FRAGMENT") as library:
                library.define(f"{name}({', '.join(f'Tensor x{i}' for i in range(count))}) -> Tensor")
                library.impl(name, lambda *given: -given[0], "CPU")
                y = getattr(torch.ops.odd, name)(*[torch.ones(3)] * count)
        (x * y).sqrt().sum().backward()
        print(x.grad)
        """,
        TORCH_MODES,
    )


def test_torch_tensor_that_grows_before_a_replay():
    unchanged(
        "torch",
        """
        weight, out = torch.ones(1 << 16, requires_grad=True), torch.zeros(1)
        optimizer = torch.optim.SGD([weight], 0.1)
        for step in range(4):
            if step == 3:
                out.add_(1)
                torch.neg(weight.detach(), out=out.resize_(0))
            (weight * out).sqrt().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            if step == 2:
                weight.data.fill_(1)
        print(weight.isnan().sum())
        """,
        TORCH_MODES,
    )


def test_torch_odd_shapes_types_and_memory():
    unchanged(
        "torch",
        """
        bad = torch.tensor([-1.0, 0.0, 2.0, 3.0]).log()
        np.save("mapped.npy", bad.numpy())
        bytes_ = bytearray(b"x" + bad.numpy().tobytes())
        for x in [
            bad[0], bad[:0], bad[4:].view(0, 5), bad.view([1] * 62 + [2, 2]).mT, bad.expand(3, 2, 4),
            bad.as_strided([3, 2], [1, 1]), bad.view(torch.float16)[1::2], bad.view(torch.complex64).conj(),
            torch.empty(0).set_(bad.untyped_storage(), 1, [2], [2]),
            torch.from_numpy(np.load("mapped.npy", mmap_mode="c")),
            torch.frombuffer(bytes_, dtype=torch.float32, offset=1),
        ]:
            y = x.clone().mul_(x) / x
            print(y.shape, y.isnan().flatten().sum(), x.new_full([2, 3], torch.inf).sub_(torch.inf))
        print(bad.view([1] * 200 + [4]).clone().flatten())
        for dtype in torch.float4_e2m1fn_x2, torch.uint4, torch.bits16, torch.float8_e8m0fnu:
            print(bad.view(dtype).clone().view(torch.uint8).sum())
        print(bad.to_sparse().mul(2).to_dense(), bad.to_mkldnn().to_dense())
        if (child := os.fork()) == 0:
            os._exit(int((bad * 2).isnan().sum()))
        print(os.waitpid(child, 0)[1])
        """,
        TORCH_MODES,
    )


@pytest.mark.parametrize("level", ["ops", "full"])
def test_tensorflow_constants_that_are_stored_short(level):
    path, report = unchanged(
        "tensorflow",
        """
        for dtype in tf.float32, tf.float64, tf.float16, tf.complex128:
            print(tf.function(lambda: tf.zeros([78400, 10], dtype))().shape)
        tail = np.float32([1, 2] + [3] * 9998)
        print(tf.function(lambda: (tf.ones([7840, 10]), tf.constant(tail) + 0, tf.zeros([0, 9])))())
        with tf.Graph().as_default(), v1.Session() as session:
            weights = v1.Variable(tf.zeros([784, 10]))
            session.run(v1.global_variables_initializer())
            loss = tf.reduce_sum(tf.math.log(weights - 1))  # born
            print(session.run([loss, v1.train.GradientDescentOptimizer(0.1).minimize(loss * loss)]))
        """,
        level=level,
    )
    assert_blamed(report, path, op="log")


def test_tensorflow_function_that_is_only_a_constant_is_healthy():
    _, report = unchanged("tensorflow", "print(tf.function(lambda: tf.zeros([784, 10]))().shape)")
    assert report["verdict"] == "healthy"


def test_tensorflow_odd_shapes_and_types():
    _, report = unchanged(
        "tensorflow",
        """
        variable = tf.Variable([1.0, 2.0], shape=tf.TensorShape(None))
        def work(x):
            y = tf.math.log(x)
            flat = tf.reshape(y, [-1])
            variable.assign(flat)
            items = tf.TensorArray(y.dtype, 1).write(0, y)
            images = tf.reshape(flat, [-1, 1, 1, 1])
            unfilled = v1.nn.fused_batch_norm(images, [1.0], [0.0], [0.0], [1.0], is_training=False)
            return [
                items.stack() * 2, flat[1:] + 1, tf.strings.to_number(tf.as_string(flat)), unfilled[0],
                tf.bitcast(flat, tf.float16), tf.complex(flat, flat) * 2, tf.where(flat > 0, flat, 0.0),
                tf.sparse.to_dense(tf.sparse.from_dense(flat)), tf.bitcast(flat, tf.qint32), variable * 2,
            ]
        for shape in [], [0], [3, 0], [1] * 30 + [3]:
            for function in work, tf.function(work):
                print([result.shape for result in function(-tf.ones(shape))])
        print(tf.function(lambda x: (tf.sqrt(x), x[:0] / 0), jit_compile=True)(-tf.ones(2)))
        """,
    )
    assert not any("failed" in what for what in gaps(report))


def test_jax_odd_shapes_types_and_layouts():
    _, report = unchanged(
        "jax",
        """
        from jax.experimental.layout import Format, Layout
        @jax.jit
        def work(x, other):
            return jnp.log(x), other, x[..., None][..., :0] / 0
        for shape in (), (0,), (3, 0), (1,) * 30 + (3,):
            print(jax.tree.map(jnp.shape, work(-jnp.ones(shape), jax.random.key(0))))
        for dtype in jnp.int4, jnp.float4_e2m1fn, jnp.float8_e3m4, jnp.float8_e8m0fnu, jnp.complex64, bool:
            print(work(-jnp.ones(3), jnp.ones(1001, dtype))[1][-1])
        x = jnp.arange(-3.0, 3.0).reshape(2, 3)
        by_columns = Format(Layout((1, 0)), x.sharding)
        root = jax.jit(jnp.sqrt, in_shardings=by_columns, out_shardings=by_columns)
        print(root(jax.device_put(x, by_columns)))
        y = jax.jit(lambda x: jnp.sqrt(x) * 2, donate_argnums=0)(x)
        z = y + 1
        y.delete()
        print(x.is_deleted(), z)
        """,
    )
    assert not any("failed" in what for what in gaps(report))


def test_jax_check_that_is_given_narrower_buffers_than_it_expects():
    """As in an executable that another process compiled."""
    path = script(
        """
        from whynan._jax import programs
        wide = jax.jit(lambda x: x * 2)
        wide(np.ones(3, np.complex64))
        x = np.ones(1 << 20, np.int8)
        check = jax.ffi.ffi_call("whynan_check", [], has_side_effect=True)
        number = np.int64(max(programs.by_number))
        jax.jit(lambda x: (check(x, x, program=number), x)[1])(x).block_until_ready()
        """,
        prelude=PRELUDES["jax"],
    )
    assert "calls of compiled JAX functions that whynan failed to check" in gaps(watch(path, framework="jax"))


def test_onnxruntime_odd_shapes_and_types():
    unchanged(
        "onnxruntime",
        """
        session = load('''g (float[n] x, string[m] s) => (float[n] y, string[m] t, seq(float[n]) l, float z,
                optional(float[n]) o) {
            y = Sqrt(x) t = Identity(s) l = SequenceConstruct(y, y) z = ReduceMean<keepdims = 0>(y)
            o = Optional<type = float[n]>() }''')
        for x in np.float32([]), np.float32([-1, 0, 4, 9])[::-2], np.float32([-1, 4]):
            print(session.run(None, {"x": x, "s": np.array(["a", ""], object)}))
        """,
    )


def test_onnxruntime_results_that_outlive_their_session():
    unchanged(
        "onnxruntime",
        """
        session = load("g (float[n] x) => (float[n] y, int64[1] i) { r = Sqrt(x) y = Neg(x) i = ArgMax(r) }")
        binding = session.io_binding()
        binding.bind_output("y")
        binding.bind_output("i")
        for value in 4, -1, 9:
            binding.bind_cpu_input("x", np.full(1 << 12, value, np.float32))
            session.run_with_iobinding(binding)
            results = binding.copy_outputs_to_cpu()
            print(results)
        del session, binding
        gc.collect()
        print(results)
        """,
    )


def test_daemon_threads_that_are_inside_whynan_when_python_ends():
    path = script(
        """
        def work(barrier, call):
            call()
            barrier.wait()
            while True:
                call()
        large = np.ones(1 << 20)
        calls = [lambda: np.log(-np.ones(3)), lambda: whynan.health(large)] * 2
        barrier = threading.Barrier(len(calls) + 1)
        for call in calls:
            threading.Thread(target=work, args=[barrier, call], daemon=True).start()
        barrier.wait()
        """,
        prelude="import threading, numpy as np, onnxruntime, whynan\n",
    )
    assert run(path).report["program_status"] == 0
