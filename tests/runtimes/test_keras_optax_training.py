"""Training that stays finite, with Keras on TensorFlow and with Optax."""

import pytest
from harness import script, watch

DATA = """
import numpy as np
rng = np.random.default_rng(0)
x = rng.normal(size=(400, 16, 8)).astype('float32')
y = x @ rng.normal(size=(8, 1)).astype('float32') + rng.normal(size=(400, 16, 1)).astype('float32') / 4
"""
KERAS = """
import keras, tensorflow as tf
keras.utils.set_random_seed(0)
def make(dtype='float32'):
    layers = [keras.layers.Dense(size, dtype=dtype, name=name) for name, size in [('body', 8), ('head', 1)]]
    return keras.Sequential([keras.Input([8]), *layers], name='net')
def fit(optimizer, steps, model=None, **options):
    model = model or make()
    model.compile(optimizer, 'mse', **options)
    model.fit(x[:steps].reshape(-1, 8), y[:steps].reshape(-1, 1), batch_size=16, shuffle=False, verbose=0)
    print(model.get_weights()[0].tobytes().hex())
def loop(optimizer, steps, model, wrap=tf.function, maximises=False):
    def step(rows, wanted):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((tf.cast(model(rows), 'float32') - wanted) ** 2)
        gradients = tape.gradient(loss, model.trainable_variables)
        optimizer.apply([-one if maximises else one for one in gradients], model.trainable_variables)
    step = wrap(step)
    for at in range(steps):
        step(x[at], y[at])
    print(model.get_weights()[0].tobytes().hex())
"""
OPTAX = """
import jax, jax.numpy as jnp, optax
def make(dtype='float32'):
    shapes = {'body': (8, 8), 'head': (8, 1)}
    return {name: jnp.asarray(rng.normal(size=shape) / 3, dtype) for name, shape in shapes.items()}
def error(params, rows, wanted):
    return jnp.mean((rows @ params['body'] @ params['head'] - wanted) ** 2)
def stepper(optimizer, gradient=jax.grad(error)):
    def step(params, state, rows, wanted):
        updates, state = optimizer.update(gradient(params, rows, wanted), state, params)
        return optax.apply_updates(params, updates), state
    return step
def loop(optimizer, steps, params, step=None):
    step = step or jax.jit(stepper(optimizer), donate_argnums=(0, 1))
    state = optimizer.init(params)
    for at in range(steps):
        params, state = step(params, state, x[at], y[at])
    print(np.asarray(params['body']).tobytes().hex())
"""
PRELUDES = {"tensorflow": DATA + KERAS, "jax": DATA + OPTAX}
# Past the first samples, one batch swamps Adam's second moment.
SPIKE = "y[300] *= 3000\n"

# Each with its cause, and the step or the parameter that is to be named.
FAULTS = {
    "fit": ("tensorflow", SPIKE + "fit(keras.optimizers.Adam(0.02), 330)", "loss-spike", 300),
    "fit under XLA": (
        "tensorflow",
        "fit(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(2e-5, 900)), 40, make('bfloat16'), "
        "jit_compile=True)",
        "update-rounded-away",
        "net/",
    ),
    "eager tape": (
        "tensorflow",
        "loop(keras.optimizers.Adam(3.0), 30, make(), lambda step: step)",
        "divergence",
        None,
    ),
    "tape in a function": (
        "tensorflow",
        "x[9] /= 100; y[9] /= 100\nloop(keras.optimizers.Adam(1e-4, beta_2=0.0), 20, make())",
        "update-too-large",
        "net/",
    ),
    "stopped gradient": (
        "tensorflow",
        """
model = make()
model.layers[0].activation = tf.stop_gradient
loop(keras.optimizers.SGD(0.01), 40, model)
""",
        "never-updated",
        "net/",
    ),
    "jitted step": ("jax", SPIKE + "loop(optax.adam(0.02), 330, make())", "loss-spike", 300),
    "eager update": (
        "jax",
        "adam = optax.adam(3.0)\nloop(adam, 30, make(), stepper(adam, jax.jit(jax.grad(error))))",
        "divergence",
        None,
    ),
    "eager step": (
        "jax",
        "optimizer = optax.adam(2e-5)\nloop(optimizer, 20, make('bfloat16'), stepper(optimizer))",
        "update-rounded-away",
        "",
    ),
    "train state": (
        "jax",
        """
from flax.training.train_state import TrainState
x[9] /= 100; y[9] /= 100
optimizer = optax.chain(optax.clip(1.0), optax.adam(optax.cosine_decay_schedule(1e-4, 900), b2=0.0))
@jax.jit
def step(state, key, rows, wanted):
    rows += jax.random.normal(key, rows.shape) / 1e4
    return state.apply_gradients(grads=jax.grad(error)(state.params, rows, wanted))
state = TrainState.create(apply_fn=None, params=make(), tx=optimizer)
for at in range(30):
    state = step(state, jax.random.key(at), x[at], y[at])
""",
        "update-too-large",
        "",
    ),
}

HEALTHY = {
    "tensorflow": """
model = make()
first = model.get_weights()
optimizer = keras.optimizers.Adam(0.05)
fit(optimizer, 60, model)
model.set_weights([3 * weight for weight in first])  # as for the next fold
fit(optimizer, 60, model)
loop(keras.optimizers.SGD(0.002), 40, make(), maximises=True)
y[40] *= 3000  # and clipping keeps that batch from doing harm
fit(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.01, global_clipnorm=1.0)), 60)
fit(keras.optimizers.Adam(0.02, global_clipnorm=1.0), 60)
table = keras.Sequential([keras.layers.Lambda(tf.abs), keras.layers.Embedding(9, 4), keras.layers.Flatten(),
                          keras.layers.Dense(8200), keras.layers.Lambda(lambda wide: wide[:, :1])])
table(x[0])
loop(keras.optimizers.Adam(1e-4), 2, table)
""",
    "jax": """
optimizer = optax.inject_hyperparams(optax.adam)(0.05)
step = jax.jit(stepper(optimizer))
for size in 1, 3:  # a second run begins with a loss far above the first's last
    loop(optimizer, 60, jax.tree.map(lambda weight: size * weight, make()), step)
parts = {'body': optax.set_to_zero(), 'head': optax.adam(0.02)}
frozen = optax.multi_transform(parts, {name: name for name in parts})
loop(frozen, 40, make())
loop(optax.chain(optax.scale(-1), optax.sgd(0.002)), 40, make())  # it maximises
loop(optax.chain(optax.adam(1e-5), optax.scale(1000)), 40, make())
y[40] *= 3000  # and clipping keeps that batch from doing harm
loop(optax.chain(optax.clip_by_global_norm(1), optax.adam(0.02)), 60, make())
""",
}


def findings_of(framework, body, mode="native", **options):
    path = script(body, prelude=PRELUDES[framework])
    report = watch(path, mode, framework=framework, **options)
    assert not report["unwatched"], report
    return report["findings"]


@pytest.mark.parametrize(
    ("name", "mode"),
    [*((name, "native") for name in FAULTS), ("jitted step", "reductions"), ("eager update", "reductions")],
)
def test_bad_training_gets_its_cause(name, mode):
    framework, body, cause, named = FAULTS[name]
    findings = findings_of(framework, body, mode)
    assert [finding["cause"] for finding in findings[:1]] == [cause], findings
    if isinstance(named, int):
        assert findings[0]["step"] == named
    elif named is not None:
        assert any(named + layer in findings[0]["harm"] for layer in ("body", "head")), findings


@pytest.mark.parametrize("framework", HEALTHY)
def test_healthy_training_is_quiet_and_unchanged(framework):
    path = script(HEALTHY[framework], prelude=PRELUDES[framework])
    report = watch(path, framework=framework)
    assert (report["verdict"], report["unwatched"]) == ("healthy", []), report
    assert report["stdout"] == watch(path, None, framework=framework)["stdout"]


def test_sentinel_does_not_judge_training():
    assert findings_of("jax", FAULTS["jitted step"][1], level="sentinel") == []
