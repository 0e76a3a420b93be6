"""Each way that torch runs an op is seen, by both kinds of capture, and none is disturbed."""

import pytest
from harness import assert_blamed, script, watch

MODEL = """
class Head(nn.Module):
    def forward(self, x):
        return x.square().sum(1).sqrt()  # born
model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Sequential(Head()))
def batch(step):
    return torch.randn(3, 4) * torch.tensor([[1.0], [float(step != 2)], [1.0]])
"""

FAULTS = {
    "in place on a view": (
        """
        x = torch.tensor([[1.0, 2.0], [3.0, -4.0]])
        x[1].log_()  # born
        print(x[0].sum().item())
        print(x.t()[1].sum().item())
        """,
        {"op": "log", "cause": "log-of-negative", "step": None},
    ),
    "through .data": (
        """
        w = nn.Parameter(torch.ones(3))
        w.data.div_(torch.tensor([1.0, 0.0, 1.0]))  # born
        (w * w).sum().backward()
        """,
        {"op": "div", "cause": "division-by-zero"},
    ),
    "into out=": (
        """
        result = torch.empty(2)
        torch.sqrt(torch.tensor([1.0, -1.0]), out=result)  # born
        result.tolist()
        """,
        {"op": "sqrt"},
    ),
    "under autocast": (
        """
        layer = nn.Linear(8, 8)
        with torch.autocast("cpu", torch.float16):
            y = layer(torch.full((2, 8), 6e4) * layer.weight[0].sign().detach())  # born
        y.float().sum().backward()
        """,
        {"op": "addmm", "cause": "overflow", "name": "layer"},
    ),
    "in a custom backward": (
        """
        class Root(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(y := x.sqrt())
                return y
            @staticmethod
            def backward(ctx, grad):
                return grad / (2 * ctx.saved_tensors[0])  # born
        w = nn.Parameter(torch.tensor([0.0, 1.0]))
        opt = torch.optim.SGD([w], lr=0.1)
        Root.apply(w).sum().backward()
        opt.step()
        """,
        {"op": "div", "phase": "backward", "step": 0},
    ),
    "in inference mode": (
        """
        with torch.inference_mode():
            x = torch.zeros(2, 3)
            x /= x.sum(1, keepdim=True)  # born
            print(x.argmax(1)[0].item())
        """,
        {"op": "div", "phase": "forward"},
    ),
    "on another thread": (
        """
        from concurrent.futures import ThreadPoolExecutor
        def work(x):
            return x.acos()  # born
        with ThreadPoolExecutor(3) as pool:
            angles = list(pool.map(work, torch.tensor([0.5, 0.2, 1.5, 0.1])))
        print(torch.stack(angles).mean().item())
        """,
        {"op": "acos"},
    ),
    "at the edge of acos": (
        """
        w = nn.Parameter(torch.tensor([0.5, 1.0]))
        opt = torch.optim.SGD([w], lr=0.1)
        w.acos().sum().backward()  # born
        opt.step()
        """,
        {"op": "acos", "phase": "backward", "cause": "acos-gradient-at-one"},
    ),
    "as a learning rate from NumPy": (
        """
        w = nn.Parameter(torch.ones(2))
        rate = float(np.sqrt(-1.0))  # born
        w.sum().backward()
        optimizer = torch.optim.SGD([w])
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        """,
        {"op": "sqrt", "phase": "input", "harm": "the weights became NaN at step 0"},
    ),
    "between updates by hand": (
        """
        w = torch.ones(2, requires_grad=True)
        for step in range(4):
            target = torch.ones(2) / (step - 2)  # born
            (w - target).square().sum().backward()
            with torch.no_grad():
                w -= 0.1 * w.grad
        """,
        {"op": "div", "step": 2, "explanation": "the divisor, a plain number, is 0, which gives +inf"},
    ),
    "in a remainder": (
        """
        time, period = torch.tensor([5.0, 7.0]), torch.tensor([2.0, 0.0])
        time.remainder(period).tolist()  # born
        """,
        {"cause": "division-by-zero", "explanation": "period[1] is 0 (1 of 2 elements), which gives NaN"},
    ),
    "in a loss over nothing": (
        "nn.functional.binary_cross_entropy_with_logits(torch.ones(0), torch.ones(0)).item()  # born",
        {"cause": "empty-reduction"},
    ),
    "in an op that whynan does not know": (
        """
        @torch.library.custom_op("mine::shrink", mutates_args=())
        def shrink(x: torch.Tensor) -> torch.Tensor:
            return torch.from_numpy(np.where(x.numpy() > 1, np.float32("nan"), x.numpy()))
        y = shrink(torch.tensor([0.0, 2.0]))  # born
        print((y + 1).sum().item())
        """,
        {"op": "shrink", "cause": "domain-error"},
    ),
}


@pytest.mark.parametrize("case", FAULTS)
def test_a_fault_is_seen(case, mode):
    body, fields = FAULTS[case]
    path = script(body)
    assert_blamed(watch(path, mode), path, **fields)


@pytest.mark.parametrize(
    ("options", "forward"),
    [
        ("foreach=False", "model(x)"),
        ("foreach=True", "checkpoint(model, x, use_reentrant=False)"),
        ("fused=True", "checkpoint(model, x.requires_grad_(), use_reentrant=True)"),
    ],
)
def test_optimizers_and_checkpointing_keep_module_line_phase_and_step(options, forward, mode):
    path = script(
        MODEL
        + f"""
from torch.utils.checkpoint import checkpoint
opt = torch.optim.AdamW(model.parameters(), {options})
for step in range(4):
    x = batch(step)
    opt.zero_grad()
    {forward}.sum().backward()
    opt.step()
"""
    )
    found = assert_blamed(watch(path, mode), path, op="sqrt", phase="backward", step=2, name="1.0")
    assert found["harm"] == "the weights became NaN at step 2"


def test_a_negative_determinant_is_not_a_placeholder():
    path = script("torch.tensor([[1.0, 2.0], [2.0, 1.0]]).logdet().item()  # born")
    assert_blamed(watch(path), path, op="logdet", cause="log-of-negative")


def test_the_ignore_mark_silences_its_line_alone(mode):
    path = script("""
        print(torch.tensor(-1.0).log().item())  # whynan: ignore
        print(torch.tensor(-1.0).sqrt().item())  # born
    """)
    report = watch(path, mode)
    assert_blamed(report, path, op="sqrt")
    assert len(report["findings"]) == 1


def test_function_transforms_and_subclasses_work(mode):
    path = script("""
        class Tagged(torch.Tensor):
            pass
        x = torch.randn(4, 3)
        print(torch.func.vmap(torch.func.grad(lambda v: v.sin().sum()))(x).tolist())
        print(torch.func.jvp(torch.exp, (x,), (x,))[1].tolist(), type(x.as_subclass(Tagged) + 1).__name__)
    """)
    report = watch(path, mode)
    assert report["verdict"] == "healthy"
    assert report["stdout"] == watch(path, None)["stdout"]


@pytest.mark.parametrize(
    ("context", "make"),
    [("FlopCounterMode(display=False)", "x"), ("contextlib.nullcontext()", "TwoTensor(x.abs(), x)")],
)
def test_ops_below_a_dispatch_mode_or_a_subclass_are_seen(context, make):
    path = script(f"""
        import contextlib
        from torch.testing._internal.two_tensor import TwoTensor
        from torch.utils.flop_counter import FlopCounterMode
        x = torch.tensor([1.0, -1.0], requires_grad=True)
        with {context}:
            y = {make}.log()  # born
            y.sum().backward()
    """)
    assert_blamed(watch(path), path, op="log", phase="forward")


TRAINING = """
    import hashlib
    body = nn.Sequential(nn.Conv1d(8, 8, 3, padding=1), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.GELU())
    encoder = nn.TransformerEncoderLayer(512, 4, 32, batch_first=True)
    weights = [*body.parameters(), *encoder.parameters()]
    opt = torch.optim.AdamW(weights)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
    mask = nn.Transformer.generate_square_subsequent_mask(8)
    for step in range(4):
        with torch.autocast("cpu", torch.float16, enabled=step == 0):
            y = encoder(body(torch.randn(16, 8, 512)), mask)
        harmless = y[0, 0].float().log().nan_to_num(0, 0, 0).detach().sum()
        loss = y.float().square().mean() + harmless + y[1, 1, 1]
        opt.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(opt)
        scaler.update()
        print(loss.item().hex(), scaler.get_scale())
    print(hashlib.sha256(b"".join(w.detach().numpy().tobytes() for w in weights)).hexdigest(), torch.rand(1))
"""


@pytest.mark.parametrize("level", ["ops", "full"])
def test_losses_and_weights_are_bit_identical(level, mode):
    path = script(TRAINING)
    report = watch(path, mode, level=level)
    assert report["stdout"] == watch(path, None)["stdout"]
    assert report["verdict"] == "healthy"
    assert "the loss scaler skipped the step" in {source["reason"] for source in report["ignored"]}


@pytest.mark.parametrize("mode", ["deferred", "deferred python"])
@pytest.mark.parametrize("options", ["foreach=True", "fused=True"])
def test_each_tensor_of_a_list_op_keeps_its_own_origin(options, mode):
    path = script(f"""
        weights = [nn.Parameter(torch.ones(3)) for _ in range(40)]
        opt = torch.optim.Adam(weights, {options})
        for step in range(3):
            unused = torch.zeros(3) / 0
            harmful = torch.tensor([1.0, 1.0 - step, 1.0]).sqrt()  # born
            grads = torch._foreach_mul([unused, *[torch.ones(3)] * 39, harmful], [1.0] * 41)
            for weight, grad in zip(weights, grads[1:]):
                weight.grad = grad
            opt.step()
    """)
    assert_blamed(watch(path, mode), path, op="sqrt", step=2, harm="the weights became NaN at step 2")


def test_a_fused_optimizer_that_skips_a_step_is_pardoned(mode):
    report = watch(script(TRAINING.replace("AdamW(weights)", "AdamW(weights, fused=True)")), mode)
    assert report["verdict"] == "healthy"
    assert "the loss scaler skipped the step" in {source["reason"] for source in report["ignored"]}


@pytest.mark.parametrize("mode", ["deferred", "deferred python"])
def test_the_padding_of_gpu_attention_is_no_birth(mode):
    report = watch(
        script("""
            def padded(q, *_, **__):
                return q.clone(), torch.full((1, 1, 32), math.inf), torch.tensor(0), torch.tensor(0)
            library = torch.library.Library("aten", "IMPL")
            library.impl("_scaled_dot_product_efficient_attention", padded, "CPU")
            q = torch.ones(1, 1, 3, 8)
            torch.ops.aten._scaled_dot_product_efficient_attention(q, q, q, None, True)
        """),
        mode,
    )
    assert report["ops"] > 0
    assert report["ignored"] == []
