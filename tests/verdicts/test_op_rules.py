"""The op rules, against the runtimes' own lists of ops."""

import torch
from whynan._torch.schema import neutral_name

from whynan import _core

# An op with none of these kernels is made of other ops, which are watched in its place.
KERNELS = ("CPU", "CUDA", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
VIEW_TAGS = {torch.Tag.inplace_view, torch.Tag.view_copy}


def aten_ops_with_values():
    for name in torch._C._dispatch_get_all_op_names():
        base, _, overload = name.partition(".")
        has_kernel = any(torch._C._dispatch_has_kernel_for_dispatch_key(name, key) for key in KERNELS)
        if base.startswith("aten::") and has_kernel:
            op = getattr(getattr(torch.ops.aten, base.removeprefix("aten::")), overload or "default")
            if not op.is_view and VIEW_TAGS.isdisjoint(op.tags):
                yield neutral_name(base)


def test_every_aten_op_has_a_rule():
    names = set(aten_ops_with_values())
    assert {"layer_norm", "logsumexp", "cudnn_convolution", "scaled_mm"} <= names
    assert sorted(name for name in names if not _core.has_op_rule(name)) == []
    assert not _core.has_op_rule("an_op_of_a_later_release")
