"""Only a library's code has a role, whatever the user's folders and functions are called."""

import sys
from pathlib import Path

import pytest
from harness import assert_blamed, run, script, watch

LOG_OF_NEGATIVE = {
    "torch": "import torch\nprint(float(torch.tensor([1.0, -2.0]).log().sum()))  # born\n",
    "jax": "import jax.numpy as jnp\nprint(float(jnp.log(jnp.array([1.0, -2.0])).sum()))  # born\n",
    "tensorflow": """\
import tensorflow as tf
mean = tf.Variable([0.0, 0.0], trainable=False)
mean.assign(tf.math.log([1.0, -2.0]))  # born
""",
}
ENTRY = """\
[[tool.whynan.libraries]]
role = "{role}"
package = "lab"
files = "tools.py"
functions = "use_*"
"""


def script_in(folder, body, name="program.py"):
    Path(folder).mkdir(parents=True, exist_ok=True)
    return script(body, name=f"{folder}/{name}", prelude="")


@pytest.mark.parametrize("framework", LOG_OF_NEGATIVE)
def test_a_folder_gives_no_role(framework):
    for folder in "optimizers", "keras/metrics", "optax/_src", "torch/optim":
        path = script_in(Path("work", folder), LOG_OF_NEGATIVE[framework])
        assert_blamed(watch(path, framework=framework), path, op="log", phase="forward")


def test_a_folder_called_losses_takes_no_role_away():
    path = script_in(
        "losses",
        """
        import jax, jax.numpy as jnp, optax
        w, optimizer = jnp.ones(2), optax.adam(0.1, eps=0.0)
        updates, _ = optimizer.update(jnp.zeros(2), optimizer.init(w))  # born
        print(float(updates.sum()))
        """,
    )
    assert_blamed(watch(path, framework="jax"), path, op="div", phase="optimizer")


def test_a_function_gives_no_role_in_tensorflow():
    path = script(
        """
        mean = tf.Variable([0.0], trainable=False)
        def _init_from_data():
            mean.assign(tf.math.log([-2.0]))  # born
        def load():
            _init_from_data()
        load()
        """,
        prelude="import tensorflow as tf\n",
    )
    assert_blamed(watch(path, framework="tensorflow"), path, op="log", phase="forward")


@pytest.mark.parametrize("given", ["evaluate", "closure=functools.partial(evaluate)", "Objective()"])
def test_what_an_optimizer_is_given_to_call_is_the_forward_pass(given):
    path = script(
        f"""
        import functools
        w = torch.ones(2, requires_grad=True)
        def evaluate():
            target = torch.tensor([1.0, -2.0]).log()  # born
            loss = (w * target).sum()
            loss.backward()
            return loss
        class Objective:
            def __call__(self):
                return evaluate()
        torch.optim.SGD([w], lr=0.1).step({given})
        """
    )
    assert_blamed(watch(path), path, op="log", phase="forward")


def test_a_function_called_closure_may_be_part_of_an_optimizer():
    path = script(
        """
        def closure(w):
            w.data -= torch.tensor([1.0, -2.0]).log()  # born
        class Descent(torch.optim.Optimizer):
            def step(self):
                closure(w)
        w = torch.ones(2, requires_grad=True)
        Descent([w], {}).step()
        """
    )
    assert_blamed(watch(path), path, op="log", phase="optimizer")


def package_with_role(role, body):
    script_in("lab", "", "__init__.py")
    Path("pyproject.toml").write_text(ENTRY.format(role=role))
    return script_in("lab", body, "tools.py")


def test_a_projects_optimizer_still_has_its_weights_judged():
    tools = package_with_role(
        "optimizer",
        """
        import torch
        def use_rate(w, rate):
            w.data -= torch.tensor(rate).log()  # born
        """,
    )
    path = script(
        """
        import sys; sys.path.insert(0, ".")
        from lab.tools import use_rate
        w = torch.ones(2, requires_grad=True)
        w.sum().backward()
        use_rate(w, -1.0)
        """
    )
    assert_blamed(watch(path), tools, op="log", phase="optimizer", harm="the weights became NaN at step 0")


def test_a_projects_entries_reach_a_child_in_another_folder(tmp_path_factory):
    package_with_role(
        "dry-run", "import torch\ndef use_shapes():\n    print(float(torch.tensor(-1.0).log()))"
    )
    child = script("from lab.tools import use_shapes; use_shapes()", name="child.py")
    outcome = run("--", "env", "-C", tmp_path_factory.mktemp("elsewhere"), sys.executable, child)
    assert (outcome.stdout, outcome.report["verdict"]) == ("nan\n", "healthy"), outcome.stderr
    assert outcome.report["ops"] > 0
