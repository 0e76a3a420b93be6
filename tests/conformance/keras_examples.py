"""Keras ships no tests. These are its docstrings' examples, its own check of a layer, and its optimizers."""

import ast
import doctest
import functools
import inspect
import itertools
import re

import keras
import numpy as np
from keras.src.testing import TestCase
from outcomes import array_of

MODULES = "activations constraints initializers layers losses metrics ops optimizers random regularizers"
# Examples that would use the network.
DOWNLOADS = re.compile(r"http|datasets|get_file|applications|from_preset")
# For the arguments that a layer requires.
ARGUMENTS = dict(units=4, filters=4, kernel_size=2, pool_size=2, rate=0.25, stddev=0.5, factor=0.25, n=2)
SHAPES = (2, 6), (2, 6, 3), (2, 6, 6, 3), (2, 6, 6, 6, 3)


@functools.cache
def groups():
    found = {}
    for module in MODULES.split():
        for name, member in inspect.getmembers(getattr(keras, module), callable):
            text = inspect.cleandoc(member.__doc__ or "")
            if ">>>" in text and not DOWNLOADS.search(text):
                found[f"example {module}.{name}"] = functools.partial(examples, text)
            if is_kind_of(member, keras.Layer) and set(required_by(member)) <= set(ARGUMENTS):
                found[f"layer {name}"] = functools.partial(layer_checks, member)
            if is_kind_of(member, keras.Optimizer) and not required_by(member):
                found[f"optimizer {name}"] = functools.partial(fits, member, keras.losses.Huber)
            if is_kind_of(member, keras.Loss):
                found[f"loss {name}"] = functools.partial(fits, keras.optimizers.SGD, member)
    return found


def is_kind_of(member, base):
    return inspect.isclass(member) and issubclass(member, base) and member is not base


def required_by(cls):
    parameters = inspect.signature(cls.__init__).parameters.values()
    return [p.name for p in parameters if p.default is p.empty and p.kind == p.POSITIONAL_OR_KEYWORD][1:]


def cases(group):
    keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(0)
    return groups()[group]()


def examples(text):
    names = {"keras": keras, "np": np, "ops": keras.ops, "layers": keras.layers, **vars(keras.ops)}
    # Many are indented in ways that doctest's own parser refuses.
    for index, match in enumerate(doctest.DocTestParser._EXAMPLE_RE.finditer(text)):
        source = re.sub(r"(?m)^ *(>>>|\.\.\.) ?", "", match["source"])
        yield str(index), functools.partial(evaluate, source, names)


def evaluate(source, names):
    """The value of an expression, or the names that a statement binds."""
    tree = ast.parse(source)
    if len(tree.body) == 1 and isinstance(tree.body[0], ast.Expr):
        return eval(source, names)
    before = dict(names)
    exec(source, names)
    return {name: value for name, value in names.items() if before.get(name) is not value and name[0] != "_"}


def layer_checks(cls):
    arguments = {name: ARGUMENTS[name] for name in required_by(cls)}
    for is_pair, shape in itertools.product((False, True), SHAPES):
        pair = list(np.random.uniform(size=(2, *shape)).astype(np.float32))
        data = pair if is_pair else pair[0]
        accepted = []

        def call(data=data, accepted=accepted):
            accepted.append(cls(**arguments)(data, training=True))
            return accepted

        yield f"call with {1 + is_pair} of {shape}", call
        if accepted:
            yield "check", functools.partial(TestCase().run_layer_test, cls, arguments, input_data=data)
            return


def fits(optimizer, loss):
    def fit(**options):
        model = keras.Sequential([keras.Input([6]), keras.layers.Dense(3, "sigmoid")])
        model.compile(optimizer(), loss(), **options)
        x, y = np.random.normal(size=(8, 6)), np.random.uniform(size=(8, 3))
        return model.fit(x, y, batch_size=4, verbose=0).history, model.weights, model.optimizer.variables

    yield "eager", functools.partial(fit, run_eagerly=True)
    yield "graph", functools.partial(fit, jit_compile=False)
    yield "xla", functools.partial(fit, jit_compile=True)


def tensor(value):
    if keras.ops.is_tensor(value) or isinstance(value, keras.Variable):
        return array_of(keras.ops.convert_to_numpy(value), type(value).__name__)
    return None


def touch():
    keras.ops.convert_to_numpy(keras.ops.exp(np.ones(2, np.float32)))
