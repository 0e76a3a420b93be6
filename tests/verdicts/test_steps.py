"""An update that is written by hand is one step, however it is written."""

import textwrap

import pytest
from harness import assert_blamed, script, watch

TORCH = """\
import torch
torch.manual_seed(0)
x, y = torch.randn(8, 3), torch.randn(8)
w, b = torch.randn(3, requires_grad=True), torch.zeros(1, requires_grad=True)
def loss_of(w, b):
    return ((x @ w + b - y) ** 2).mean()
"""
TORCH_STEPS = {
    "no_grad": """
        loss_of(w, b).backward()
        with torch.no_grad():
            w -= 0.1 * w.grad
            b -= 0.1 * b.grad
            w.grad.zero_(); b.grad.zero_()
        """,
    "data in place": """
        loss_of(w, b).backward()
        for p in (w, b):
            p.data -= 0.1 * p.grad.data
            p.grad.data.zero_()
        """,
    "data replaced": """
        loss_of(w, b).backward()
        for p in (w, b):
            p.data = p.data - 0.1 * p.grad
            p.grad = None
        """,
    "rebound": """
        loss_of(w, b).backward()
        w = (w - 0.1 * w.grad).detach().requires_grad_()
        b = (b - 0.1 * b.grad).detach().requires_grad_()
        """,
    "rebound under no_grad": """
        loss_of(w, b).backward()
        with torch.no_grad():
            w, b = w - 0.1 * w.grad, b - 0.1 * b.grad
        w.requires_grad_(); b.requires_grad_()
        """,
    "rebound from autograd.grad": """
        gw, gb = torch.autograd.grad(loss_of(w, b), (w, b))
        w, b = (w.detach() - 0.1 * gw).requires_grad_(), (b.detach() - 0.1 * gb).requires_grad_()
        """,
    "norm logged between": """
        loss_of(w, b).backward()
        for p in (w, b):
            p.data.add_(p.grad, alpha=-0.1)
            print(p.norm().item())
            p.grad.zero_()
        """,
    "loss logged between": """
        loss = loss_of(w, b)
        loss.backward()
        for p in (w, b):
            with torch.no_grad():
                p -= 0.1 * p.grad
            print((loss * 2).item())
            p.grad = None
        """,
    "momentum outside no_grad": """
        loss_of(w, b).backward()
        for p in (w, b):
            p.m = 0.9 * getattr(p, 'm', 0) + p.grad + 0.01 * p
            p.data -= 0.1 * p.m.data
            p.grad = None
        """,
    "projected and evaluated": """
        loss_of(w, b).backward()
        with torch.no_grad():
            w -= 0.1 * w.grad
            b -= 0.1 * b.grad
            w.clamp_(-1, 1)
        print(loss_of(w, b).item())
        w.grad.zero_(); b.grad.zero_()
        """,
    "accumulated": """
        for _ in range(2):
            loss_of(w, b).backward()
        with torch.no_grad():
            for p in (w, b):
                p -= 0.1 * p.grad
                p.grad = None
        """,
    "foreach": """
        loss_of(w, b).backward()
        with torch.no_grad():
            torch._foreach_add_([w, b], [w.grad, b.grad], alpha=-0.1)
        w.grad = b.grad = None
        """,
    "subclass of an optimizer": """
        if step == 0:
            class O(torch.optim.SGD):
                def step(self):
                    super().step()
            torch.optim.SGD([w], lr=1)
            o = O([w, b], lr=.1)
        loss_of(w, b).backward()
        o.step()
        """,
}

TENSORFLOW = """\
import tensorflow as tf
tf.random.set_seed(0)
x, y = tf.random.normal([8, 3]), tf.random.normal([8, 1])
w, b = tf.Variable(tf.random.normal([3, 1])), tf.Variable(tf.zeros([1]))
m = [tf.Variable(tf.zeros_like(p), trainable=False) for p in (w, b)]
def loss_of(w, b):
    return tf.reduce_mean((x @ w + b - y) ** 2)
def gradients():
    with tf.GradientTape() as tape:
        tape.watch([w, b])
        loss = loss_of(w, b)
    return tape.gradient(loss, [w, b])
def update():
    for p, g in zip((w, b), gradients()):
        p.assign_sub(0.1 * g)
def gather():
    for p, g in zip(m, gradients()):
        p.assign_add(g)
def apply():
    for p, g in zip((w, b), m):
        p.assign_sub(0.1 * g)
        g.assign(tf.zeros_like(g))
def one(p, g):
    p.assign_sub(0.1 * g)
def clip():
    w.assign(tf.clip_by_value(w, -1, 1))
graph = {f.__name__: tf.function(f) for f in (update, gather, apply, one, gradients, clip)}
xla = {f.__name__: tf.function(f, jit_compile=True) for f in (update, gather, apply, one, gradients, clip)}
"""
TENSORFLOW_STEPS = {
    "logged between": """
        for p, g in zip((w, b), gradients()):
            p.assign(p - 0.1 * g)
            print(float(tf.norm(p)))
        """,
    "momentum": """
        for p, v, g in zip((w, b), m, gradients()):
            v.assign(0.9 * v + g)
            p.assign_sub(0.1 * v)
        """,
    "accumulated": "gather(); gather(); apply()",
    "graph": "graph['update']()",
    "accumulated in graphs": "graph['gather'](); graph['gather'](); graph['apply']()",
    "a graph for each": """
        for p, g in zip((w, b), graph['gradients']()):
            graph['one'](p, g)
        """,
    "gradients from a graph": """
        for p, g in zip((w, b), graph['gradients']()):
            one(p, g)
        """,
    "gradients from a graph, applied by XLA": """
        for p, g in zip((w, b), graph['gradients']()):
            xla['one'](p, g)
        """,
    "clipped by XLA": "xla['update'](); xla['clip']()",
    "accumulated by XLA": "xla['gather'](); xla['gather'](); xla['apply']()",
    "an XLA call for each": """
        for p, g in zip((w, b), xla['gradients']()):
            xla['one'](p, g)
        """,
}

JAX = """\
import jax, jax.numpy as jnp, numpy as np
r = np.random.default_rng(0)
x, y, w = (jnp.asarray(r.normal(size=s), 'float32') for s in [(8, 3), 8, 3])
b = jnp.zeros(1)
def loss_of(w, b):
    return ((x @ w + b - y) ** 2).mean()
grad = jax.grad(loss_of, (0, 1))
jgrad = jax.jit(grad)
@jax.jit
def update(w, b):
    gw, gb = grad(w, b)
    return w - 0.1 * gw, b - 0.1 * gb
one = jax.jit(lambda p, g: p - 0.1 * g)
@jax.jit
def two(w, b):
    return w - 0.1 * jax.grad(loss_of, 0)(w, b), b - 0.1 * jax.grad(loss_of, 1)(w, b)
"""
JAX_STEPS = {
    "logged between": """
        gw, gb = grad(w, b)
        w = w - 0.1 * gw
        print(loss_of(w, b))
        b = b - 0.1 * gb
        """,
    "a call for each": """
        gw, gb = jgrad(w, b)
        w, b = one(w, gw), one(b, gb)
        """,
    "a gradient for each": """
        gw = jax.grad(loss_of, 0)(w, b)
        gb = jax.grad(loss_of, 1)(w, b)
        w, b = w - 0.1 * gw, b - 0.1 * gb
        """,
    "a gradient for each, compiled": "w, b = two(w, b)",
    "gradient logged": """
        w, b = update(w, b)
        print(jnp.linalg.norm(jax.grad(loss_of)(w, b)))
        """,
}

CASES = [
    pytest.param(framework, start, step, id=f"{framework}: {name}")
    for framework, start, steps in [
        ("torch", TORCH, TORCH_STEPS),
        ("tensorflow", TENSORFLOW, TENSORFLOW_STEPS),
        ("jax", JAX, JAX_STEPS),
    ]
    for name, step in steps.items()
]


def four_times(start, step):
    return script("for step in range(4):\n" + textwrap.indent(textwrap.dedent(step), "    "), prelude=start)


@pytest.mark.parametrize("framework, start, step", CASES)
def test_four_updates_are_four_steps(framework, start, step):
    report = watch(four_times(start, step), framework=framework)
    assert (report["verdict"], report["steps"]) == ("healthy", 4)


def test_a_loop_in_a_graph_counts_each_update():
    path = script(
        "tf.function(lambda: tf.while_loop(lambda i: i < 4, lambda i: [(update(), i + 1)[1]], [0]))()",
        prelude=TENSORFLOW,
    )
    assert watch(path, framework="tensorflow")["steps"] == 4


def test_the_last_parameter_is_updated_in_the_same_step_as_the_first(mode):
    path = four_times(
        TORCH,
        """
        loss_of(w, b).backward()
        for p in (w, b):
            p.data -= p.grad / (0 if step == 2 and p is b else 10)  # born
            print(w.norm().item())
            p.grad = None
        """,
    )
    finding = assert_blamed(watch(path, mode), path, op="div", phase="optimizer", step=2)
    assert finding["harm"].endswith("at step 2")


def test_the_sentinel_level_counts_steps_that_retain_their_graph():
    start = TORCH + "optimizer = torch.optim.SGD([w, b], lr=0.1)\n"
    path = four_times(start, "loss_of(w, b).backward(retain_graph=True)\noptimizer.step()\n")
    report = watch(path, "sentinel")
    assert (report["verdict"], report["steps"]) == ("healthy", 4)
