"""PyTorch's OpInfo database: each op's samples, forward and backward, and the inputs that it refuses."""

import functools

import torch
from outcomes import array_of
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves

DTYPES = torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.complex64, torch.int64
OPS = {
    f"{op.full_name} {str(dtype).removeprefix('torch.')}": (op, dtype)
    for op in op_db
    for dtype in DTYPES
    if op.supports_dtype(dtype, "cpu")
}

torch.set_num_threads(1)
# `torch.empty` and its like then give NaN, and not whatever was in memory.
torch.use_deterministic_algorithms(True, warn_only=True)


def groups():
    return OPS


def cases(group):
    op, dtype = OPS[group]
    has_backward = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    requires_grad = has_backward and (dtype.is_floating_point or dtype.is_complex)
    torch.manual_seed(0)
    for index, sample in enumerate(op.sample_inputs("cpu", dtype, requires_grad=requires_grad)):
        results = []
        yield f"{index} forward", functools.partial(forward, op, sample, results)
        if any(result.requires_grad for result in tensors_in(results)):
            yield f"{index} backward", functools.partial(backward, sample, results)
        if op.inplace_variant and isinstance(sample.input, torch.Tensor):
            yield f"{index} in place", functools.partial(in_place, op, sample)
    if dtype == torch.float32 and op.error_inputs_func:
        for index, bad in enumerate(op.error_inputs("cpu")):
            yield f"{index} refused", functools.partial(forward, op, bad.sample_input, [])


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def forward(op, sample, results):
    results.append(op(sample.input, *sample.args, **sample.kwargs))
    return results, tensors_in([sample.input, sample.args, sample.kwargs]), torch.get_rng_state()


def backward(sample, results):
    inputs = [
        given for given in tensors_in([sample.input, sample.args, sample.kwargs]) if given.requires_grad
    ]
    outputs = [result for result in tensors_in(results) if result.requires_grad]
    seeds = [torch.randn_like(output) for output in outputs]
    return torch.autograd.grad(outputs, inputs, seeds, allow_unused=True)


def in_place(op, sample):
    target = sample.input.clone()
    return op.inplace_variant(target, *sample.args, **sample.kwargs) is target, target


def tensor(value):
    if not isinstance(value, torch.Tensor):
        return None
    traits = [type(value).__name__, value.dtype, value.layout, type(value.grad_fn).__name__, value._version]
    if value.layout == torch.strided:
        traits += value.stride(), value.storage_offset(), value.is_conj(), value._is_view()
    if value.is_meta:
        return str(traits)
    dense = value.detach().to_dense().resolve_conj().resolve_neg()
    wider = {torch.bfloat16: torch.float32, torch.complex32: torch.complex64}.get(dense.dtype, dense.dtype)
    return array_of(dense.to(wider).numpy(), *traits)


def touch():
    torch.ones(2).exp()
