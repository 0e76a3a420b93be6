"""The loop of the JAX workloads. Prints the first call's seconds; then answers counts with seconds."""

from __future__ import annotations

import functools
import sys
import time
from typing import Any

import flax.linen as nn
import jax
import optax


def serve(model: nn.Module, inputs: Any, targets: Any) -> None:
    params = jax.jit(model.init)(jax.random.key(0), inputs)
    optimizer = optax.adamw(1e-5)
    state = jax.block_until_ready(jax.jit(optimizer.init)(params))

    def loss_of(params: Any, inputs: Any, targets: Any) -> Any:
        return optax.softmax_cross_entropy_with_integer_labels(model.apply(params, inputs), targets).mean()

    # JAX's checker runs a failed call again, which donation would rule out.
    @functools.partial(jax.jit, donate_argnums=(0, 1) if "donate" in sys.argv else ())
    def step(params: Any, state: Any, inputs: Any, targets: Any) -> Any:
        loss, gradients = jax.value_and_grad(loss_of)(params, inputs, targets)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, loss

    def seconds_for(count: int) -> float:
        nonlocal params, state
        start = time.perf_counter()
        for _ in range(count):
            params, state, _loss = step(params, state, inputs, targets)
        jax.block_until_ready(params)
        return time.perf_counter() - start

    if "checker" in sys.argv:
        jax.config.update("jax_debug_nans", True)
        jax.config.update("jax_debug_infs", True)
    print(seconds_for(1), flush=True)
    for line in sys.stdin:
        print(seconds_for(int(line)), flush=True)
