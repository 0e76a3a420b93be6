"""Reads an op's schema: its neutral name, and what each argument is to it."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import torch

from whynan import _core

READ, WRITTEN, OUT, SCALAR, OTHER = "r", "w", "o", "s", "-"
STATISTICS = "b"  # written while training, though the schema does not say so
OPTION = "k"  # a number that matters only if it is not finite
SCALARS = "l"  # one for each lane
DTYPE = "d"
GROUP, PEER, TAG = "g", "p", "t"  # of a collective

_GPU_ATTENTION = {
    name.format(kernel)
    for name in ("_scaled_dot_product_{}_attention", "_{}_attention_forward")
    for kernel in ("flash", "efficient", "cudnn")
}
_OPS_WITH_LANES = ("_foreach_", "_amp_foreach_", "_fused_adam", "_fused_adagrad", "_fused_sgd")

# By the start of c10d's name, without underscores.
_COLLECTIVES = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "alltoall": "all_to_all",
    "reducescatter": "reduce_scatter",
    "reduce": "reduce_to_rank",
    "gather": "gather_to_rank",
    "scatter": "scatter_from_rank",
    "broadcast": "broadcast_from_rank",
    "send": "send",
    "recv": "recv",
}
# The name of any other library's op says nothing of what it does.
BUILT_IN = ("aten", "prims", "quantized", "_quantized", "sparse", "mkl", "mkldnn", "onednn")
UNKNOWN_CODE = "unknown_code"  # a row of OpRule
OPAQUE = "opaque"  # the overload of an op of whynan's own in which a NaN can vanish
# Of the ops in kernels/own_ops.py.
_OWN_FLAGS = {
    "updates": _core.MAY_KEEP,
    "outs": _core.MAY_KEEP | _core.UNREAD,
    "tensors": _core.MAY_KEEP | _core.UNREAD | _core.READ_EARLIER,
}
_PEER_ROLES = {"process_group": GROUP, "root_rank": PEER, "src": PEER, "dst": PEER, "tag": TAG}


class Plan(NamedTuple):
    op: int  # 0 for an op that is passed on unrecorded
    roles: str = ""
    training_argument: int = -1
    can_rerun: bool = False
    has_lanes: bool = False  # it does the same to each place in its lists of tensors
    only_first_result: bool = False  # the others are for its derivative alone, and hold infinite padding
    gap: str = ""  # why its results go unchecked
    input_flags: bytes = b""  # for each argument, or empty: see WhynanOperandFlag
    factor_argument: int = -1  # if it is 0, the op does not read its first argument


def neutral_name(name: str) -> str:
    name = name.partition("::")[2].strip("_").removeprefix("native_")
    return _core.neutral_name(_core.Runtime.TORCH, name).removeprefix("foreach_")


def _role(argument: Any, op: str, has_training_flag: bool, has_lanes: bool) -> str:
    kind = str(argument.real_type).removeprefix("Optional[").rstrip("]")
    if "Tensor" in kind:
        if argument.alias_info is not None and argument.alias_info.is_write:
            return OUT if argument.is_out or op == "input" else WRITTEN
        if op == "input" or (argument.name == "logsumexp" and "for_cpu" not in op):
            return OTHER
        if op.startswith("batch_norm_gather_stats") and argument.name.startswith("running_"):
            return WRITTEN
        is_statistic = has_training_flag and argument.name.startswith("running_")
        return STATISTICS if is_statistic else READ
    if kind in ("number", "Scalar", "float"):
        return OPTION if argument.kwarg_only else SCALAR
    if has_lanes and kind.startswith("List[number"):
        return SCALARS
    return DTYPE if kind == "ScalarType" else OTHER


def _plan_collective(name: str, overload: str) -> Plan:
    base = name.partition("::")[2].replace("_", "")
    op = next((op for start, op in _COLLECTIVES.items() if base.startswith(start)), None)
    if op is None:
        return Plan(0, gap="" if "barrier" in base or base == "checkfornan" else f"the collective {name}")
    tensor_roles = {"input": READ, "output": OUT, "tensor": {"send": READ, "recv": OUT}.get(op, WRITTEN)}
    roles = (
        tensor_roles.get(argument.name.partition("_")[0].removesuffix("s"), OTHER)
        if "Tensor" in str(argument.type)
        else _PEER_ROLES.get(argument.name, OTHER)
        for argument in torch._C._get_schema(name, overload).arguments
    )
    return Plan(_core.define_op(op, False), "".join(roles))


def _name_apart(library: str, name: str) -> str:
    """For another library's code, which the rule of an op with the same name does not describe."""
    return f"{library}::{name}" if _core.has_op_rule(name) else name


def _plan_own(name: str, overload: str) -> Plan:
    """It is shown by the name of its kernel or function, which says nothing of what that does."""
    arguments = torch._C._get_schema(name, overload).arguments
    library, _, function = name.partition("::")[2].partition("_")
    return Plan(
        _core.define_op(
            _name_apart(library, function), False, like=UNKNOWN_CODE if overload == OPAQUE else name
        ),
        "".join(_role(argument, name, False, False) for argument in arguments),
        input_flags=bytes(_OWN_FLAGS.get(argument.name, 0) for argument in arguments),
    )


@cache
def plan_for(name: str, overload: str) -> Plan:
    namespace, _, base = name.partition("::")
    if namespace == "c10d":
        return _plan_collective(name, overload)
    if namespace == "whynan":
        return _plan_own(name, overload)
    # A functional collective calls one of those, and FSDP's own ops are made of plain copies.
    if "c10d" in namespace or namespace == "fsdp":
        return Plan(0)
    # record_stream says that it writes its tensor, which another stream may be writing in fact.
    if namespace in ("profiler", "prim") or base == "record_stream":
        return Plan(0)
    schema = torch._C._get_schema(name, overload)
    tags = getattr(getattr(getattr(torch.ops, namespace), base), overload or "default").tags
    op = neutral_name(name) if namespace in BUILT_IN else _name_apart(namespace, base.strip("_"))
    names = [argument.name for argument in schema.arguments]
    training = names.index("training") if "training" in names and op == "batch_norm" else -1
    has_lanes = namespace == "aten" and base.startswith(_OPS_WITH_LANES)
    roles = "".join(_role(argument, op, training >= 0, has_lanes) for argument in schema.arguments)
    adds_product = namespace == "aten" and {"beta", "alpha"} <= set(names) and names[0] in ("self", "input")
    return Plan(
        _core.define_op(op, torch.Tag.pointwise in tags, like="" if namespace in BUILT_IN else UNKNOWN_CODE),
        roles,
        training,
        # Another library's op may have side effects, and a random one would move the generator.
        namespace == "aten" and torch.Tag.nondeterministic_seeded not in tags,
        has_lanes,
        base in _GPU_ATTENTION,
        input_flags=b"" if namespace == "aten" else bytes(_core.MAY_KEEP * (r == WRITTEN) for r in roles),
        factor_argument=names.index("beta") if adds_product else -1,
    )
