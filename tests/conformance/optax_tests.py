"""The tests in Optax's wheel. A group is one test, and its result is whether its own assertions hold."""

import functools
import importlib
import unittest
from pathlib import Path

import jax
import numpy as np
import optax
from absl import flags
from outcomes import without_addresses

ROOT = Path(optax.__file__).parent
# The first set the number of devices, which needs a process of their own. The other needs scikit-learn.
LEFT_OUT = "sharding_test.py", "lbfgs_test.py"
# Some have hundreds of parameter sets, which would crowd out the others.
MOST_OF_A_CLASS = 12

flags.FLAGS.mark_as_parsed()


@functools.cache
def groups():
    tests = {}
    for path in sorted(ROOT.rglob("*_test.py")):
        if path.name.endswith(LEFT_OUT):
            continue
        name = ".".join(path.relative_to(ROOT.parent).with_suffix("").parts)
        for of_class in unittest.defaultTestLoader.loadTestsFromModule(importlib.import_module(name)):
            members = list(of_class) if isinstance(of_class, unittest.TestSuite) else [of_class]  # a doctest
            for test in members[:: len(members) // MOST_OF_A_CLASS + 1]:
                tests[without_addresses(test.id())] = test
    return tests


def cases(group):
    yield "test", functools.partial(run, groups()[group])


def run(test):
    np.random.seed(0)
    unittest.TestSuite([test]).debug()


def tensor(value):
    return None


def touch():
    jax.numpy.exp(np.ones(2)).block_until_ready()
