"""A labelled program keeps its verdict and its finding when it is respelt or compiled."""

import pytest
from harness import all_labels, line_in, sample_of, script, watch
from respelling import respelt, statement_at

COMPILE_MODULES = """
    import runpy
    call, compiled = nn.Module._wrapped_call_impl, {{}}
    def call_compiled(module, *args, **kwargs):
        if compiled.get("inside") or torch.compiler.is_compiling():
            return call(module, *args, **kwargs)
        if module not in compiled:
            compiled[module] = torch.compile(module._call_impl, backend="aot_eager")
        compiled["inside"] = True
        try:
            return compiled[module](*args, **kwargs)
        finally:
            compiled["inside"] = False
    nn.Module.__call__ = call_compiled
    runpy.run_path({path!r}, run_name="__main__")
"""


def outcome(report, path):
    if not report["findings"]:
        return report["verdict"]
    found = report["findings"][0]
    statement = statement_at(path, line_in(found, path) or 0)
    return report["verdict"], statement, *(found[key] for key in ("op", "phase", "cause", "step"))


@pytest.mark.parametrize(("framework", "path", "label"), sample_of(all_labels(), 10))
def test_respelt(framework, path, label):
    # The programs of ONNX Runtime may export their models from torch.
    options = {"framework": framework.replace("onnxruntime", "torch"), "may_fail": True}
    copy = respelt(path)
    original, changed = watch(path, **options), watch(copy, **options)
    assert outcome(changed, copy) == outcome(original, path)
    assert (changed["error"] is None) == (original["error"] is None), changed["error"]


def has_modules_to_compile(case):
    framework, path, _ = case.values
    text = path.read_text()
    return framework == "torch" and "nn." in text and "torch.compile" not in text


@pytest.mark.parametrize(
    ("framework", "path", "label"), sample_of(list(filter(has_modules_to_compile, all_labels())), 2)
)
def test_compiled(framework, path, label):
    original = watch(path, may_fail=True)
    compiled = watch(script(COMPILE_MODULES.format(path=str(path))), may_fail=True)
    if compiled["error"] and not original["error"]:
        # Then torch itself cannot compile it, as with a second derivative, and it must fail unwatched too.
        assert watch(script(COMPILE_MODULES.format(path=str(path))), mode=None, may_fail=True)["error"]
    else:
        assert outcome(compiled, path) == outcome(original, path), compiled["unwatched"]
