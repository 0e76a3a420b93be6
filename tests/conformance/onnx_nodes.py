"""ONNX's node tests, on ONNX Runtime. A group is a module, which makes its cases as it is imported."""

import functools
import importlib
import pkgutil

import numpy as np
import onnx
import onnxruntime as ort
from onnx.backend.test.case import node

ort.set_default_logger_severity(4)


def groups():
    return [module.name.removeprefix(f"{node.__name__}.") for module in modules() if not module.ispkg]


def modules():
    return pkgutil.walk_packages(node.__path__, f"{node.__name__}.")


def cases(group):
    known = len(node._NodeTestCases)
    with np.errstate(all="ignore"):
        importlib.import_module(f"{node.__name__}.{group}")
    for case in node._NodeTestCases[known:]:
        yield case.name, functools.partial(run, case.model, [inputs for inputs, _ in case.data_sets])


def run(model, data_sets):
    ort.set_seed(1)
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    results = [[(output.name, output.type, output.shape) for output in session.get_outputs()]]
    for inputs in data_sets:
        feeds = {given.name: fed(value) for given, value in zip(model.graph.input, inputs, strict=False)}
        # The first runs take other paths through whynan than later ones.
        results += [session.run(None, feeds) for _ in range(3)]
    return results


def fed(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def tensor(value):
    return None


def touch():
    text = '<ir_version: 8, opset_import: ["": 17]> g (float[2] x) => (float[2] y) { y = Exp(x) }'
    run(onnx.parser.parse_model(text), [[np.ones(2, np.float32)]])
