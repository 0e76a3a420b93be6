"""A watched program can observe nothing of whynan's hooks: each test compares it with an unwatched run."""

import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from harness import TIMEOUT, gaps, run, script, watch


def assert_same_output(body, mode="native"):
    path = script(body)
    plain, watched = watch(path, mode=None), watch(path, mode=mode)
    assert plain["stdout"] and watched["stdout"] == plain["stdout"]
    assert not any("hook" in gap for gap in gaps(watched))
    return watched


def assert_same_run(path, python=sys.executable, **options):
    plain = subprocess.run([python, path], capture_output=True, text=True, timeout=TIMEOUT, **options)
    assert plain.returncode == 0 and plain.stdout, plain.stderr
    outcome = run("--", python, path, **options)
    assert outcome.stdout == plain.stdout, outcome.stderr
    return outcome


TRAINING_STEP = """
    layer = nn.Linear(3, 3)
    optimizer = torch.optim.SGD(layer.parameters(), lr=1e-3)
    mask = torch.full((3,), -torch.inf)
    def step():
        y = layer(torch.ones(3))
        y.sum().backward()
        optimizer.step()
        y.tolist()
        with np.errstate(divide="ignore"):
            np.log(np.zeros(1))
    step()
"""


@pytest.mark.parametrize("mode", ["native", "python", "sentinel"])
def test_every_exception_from_a_signal_handler_reaches_the_program(mode):
    report = assert_same_output(
        TRAINING_STEP
        + """
    import functools, signal
    raised = caught = 0
    def time_is_up(kind, number, frame):
        global raised
        raised += 1
        raise kind("too slow")
    handler = functools.partial(time_is_up, TimeoutError)
    signal.signal(signal.SIGVTALRM, handler)
    for _ in range(60):
        try:
            before = raised
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.001)
            while raised == before:
                with torch.enable_grad():
                    step()
        except TimeoutError:
            caught += 1
    print(caught, raised, signal.getsignal(signal.SIGVTALRM) is handler)
    print(signal.signal(signal.SIGVTALRM, signal.SIG_DFL) is handler)
    """,
        mode,
    )
    assert report["stdout"] == "60 60 True\nTrue\n"


def test_a_handler_that_is_older_than_the_hooks_waits_for_them_too():
    path = script(
        """
        import signal
        def time_is_up(*_):
            raise TimeoutError("too slow")
        signal.signal(signal.SIGUSR1, time_is_up)
        import torch
        class Signalling(torch.nn.Linear):
            def named_buffers(self):  # which whynan calls after an update
                signal.raise_signal(signal.SIGUSR1)
                return iter(())
        layer, mask = Signalling(1, 1), torch.tensor([-torch.inf])
        optimizer = torch.optim.SGD(layer.parameters())
        layer(mask).sum().backward()
        try:
            optimizer.step()
            print("lost")
        except TimeoutError:
            print("caught")
        del Signalling.named_buffers
        """,
        prelude="",
    )
    assert run(path).stdout == "caught\n"


def test_an_exception_sent_by_another_thread_reaches_the_program():
    assert_same_output(
        TRAINING_STEP
        + """
    import ctypes, sys, threading, time
    sys.setswitchinterval(1e-5)
    main, caught = threading.get_ident(), 0
    def interrupt(go):
        go.wait()
        time.sleep(0.003)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(main), ctypes.py_object(TimeoutError))
    for _ in range(30):
        go = threading.Event()
        thread = threading.Thread(target=interrupt, args=(go,))
        thread.start()
        try:
            go.set()
            while thread.is_alive():
                mask.isinf().tolist()
        except TimeoutError:
            caught += 1
        thread.join()
    print(caught)
    """
    )


@pytest.mark.parametrize("mode", ["native", "sentinel"])
def test_a_tracer_and_a_profiler_see_no_frame_of_whynan(mode):
    assert_same_output(
        TRAINING_STEP
        + """
    import sys
    for install in sys.settrace, sys.setprofile:
        files = set()
        install(lambda frame, *_: files.add(frame.f_code.co_filename))
        step()
        torch.ones(2).erfinv().sinh()
        repr(layer.weight)
        install(None)
        print([file for file in files if "/whynan/" in file and "/tests/" not in file], len(files) > 3)
    """,
        mode,
    )


def test_tracebacks_stacks_and_warnings_name_the_same_lines():
    assert_same_output("""
        import threading, traceback, warnings
        def names(frames):
            return [frame.name for frame in frames]
        def refuse(gradient):
            print(names(traceback.extract_stack()[-5:]))
            raise ValueError("refused")
        x = torch.ones(2, requires_grad=True)
        x.register_hook(refuse)
        for action in x.sum().backward, x.numpy, lambda: x.tolist(1), lambda: np.seterr(all="x"):
            try:
                action()
            except Exception as error:
                print(repr(error), names(traceback.extract_tb(error.__traceback__)))
        thread = threading.Thread(target=lambda: print(names(traceback.extract_stack())))
        thread.start()
        thread.join()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            np.log(np.zeros(1))
            torch.optim.SGD([x, x])
            x.detach().clone().requires_grad_().sum().backward(create_graph=True)
        print([(warning.filename, warning.lineno, str(warning.message)) for warning in caught])
    """)


def test_patched_functions_look_and_pickle_as_before():
    assert_same_output("""
        import copy, inspect, os, pickle, signal, weakref
        from torch.amp import GradScaler
        for function in torch.Tensor.numpy, torch.Tensor.__repr__, GradScaler.step, os._exit:
            print(type(function.__doc__), function.__name__, function.__qualname__, function.__class__)
            print(inspect.isfunction(function), inspect.isbuiltin(function), hasattr(function, "__wrapped__"))
            print(pickle.loads(pickle.dumps(function)) is function, copy.deepcopy(function) is function)
            print(b"whynan" in pickle.dumps(function), repr(function).partition(" at 0x")[0])
        print(inspect.signature(GradScaler.step), inspect.getsource(GradScaler.scale))
        print(weakref.ref(GradScaler.step)() is GradScaler.step)
        print(pickle.loads(pickle.dumps(torch.ones(2).tolist))())
        print(torch.Tensor.tolist in torch.overrides.get_testing_overrides())
    """)


def test_a_patch_of_the_programs_own_outlives_the_watch():
    path = script("""
        import whynan
        with whynan.watch():
            inner = torch.Tensor.tolist
            torch.Tensor.tolist = lambda tensor: ["mine", *inner(tensor)]
        print(torch.ones(1).tolist())
    """)
    assert watch(path, mode=None)["stdout"] == "['mine', 1.0]\n"


def test_numpys_error_state_is_the_programs_own():
    assert_same_output("""
        import contextvars, pickle, warnings
        def show():
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                try:
                    np.log(np.array([0.0, -1.0]))
                except (FloatingPointError, NameError) as error:
                    print(repr(error))
            print(np.geterr(), np.geterrcall() is None, [str(warning.message) for warning in caught])
        torch.ones(1)
        saved = pickle.loads(pickle.dumps((np.geterr(), np.geterrcall())))
        contextvars.Context().run(np.errstate(**saved[0])(show))
        old = np.seterr(all="raise", invalid="warn")
        show()
        np.seterr(**old)
        show()
        with np.errstate(divide="call", call=lambda *problem: print(problem)):
            show()
        with np.errstate(divide="log"):
            show()
        print(np.seterrcall(print))
        show()
        np.seterrcall(None)
        show()
    """)


def test_a_module_of_the_programs_is_not_hidden_or_run_by_whynan():
    for name in "html", "json", "dataclasses", "typing":
        Path(f"{name}.py").write_text(f"print('my own {name}')")
    assert_same_run(script("import html, json, dataclasses, typing", prelude=""))
    for name in "json", "dataclasses", "typing":
        Path(f"{name}.py").unlink()
    assert_same_run(script("import numpy; print(numpy.ones(1)); import html", prelude=""))


def test_the_programs_libraries_choose_the_cxx_runtime():
    system = subprocess.check_output(["c++", "-print-file-name=libstdc++.so.6"], text=True).strip()
    Path("lib").mkdir()
    Path("lib/libstdc++.so.6").write_bytes(Path(system).read_bytes())
    compiling = ["c++", "-xc++", "-", "-shared", "-fPIC", "-olib/extension.so", "-Wl,-rpath,$ORIGIN"]
    subprocess.run(compiling, input="int* made = new int;", text=True, check=True)
    path = script(
        """
        import ctypes
        ctypes.CDLL("lib/extension.so")
        import torch
        print({line.split()[-1] for line in open("/proc/self/maps") if "libstdc++" in line})
        torch.ones(1) + 1
        """,
        prelude="",
    )
    outcome = assert_same_run(path)
    assert str(Path("lib").absolute()) in outcome.stdout and outcome.report["verdict"] == "healthy"


def test_the_native_module_lets_the_interpreter_choose_the_cxx_runtime():
    """A RUNPATH would hide the RPATH by which conda's Python finds its own."""
    from whynan import _core

    assert _core.__file__.endswith(sysconfig.get_config_var("EXT_SUFFIX"))
    assert "RUNPATH" not in subprocess.check_output(["readelf", "-d", _core.__file__], text=True)


def test_the_programs_exit_handlers_are_watched_though_it_cleared_its_environment():
    path = script(
        """
        import atexit, os
        os.environ.clear()
        atexit.register(lambda: print(torch.tensor(-1.0).log().item()))
        os.environ["PATH"] = os.defpath
        import torch
        """,
        prelude="",
    )
    assert assert_same_run(path).report["verdict"] == "fault"


def test_dynamo_traces_patched_functions_as_before():
    assert_same_output("""
        from torch._dynamo.testing import CompileCounter
        class Plain(torch.optim.Optimizer):
            def __init__(self, weights):
                super().__init__(weights, {})
            @torch.no_grad()
            def step(self):
                for weight in self.param_groups[0]["params"]:
                    weight -= 0.1 * weight.grad
        w = torch.ones(2, requires_grad=True)
        optimizer, scaler = Plain([w]), torch.amp.GradScaler("cpu")
        scaler.scale(w.sum()).backward()
        for function in (
            lambda: scaler.scale(w * 2),
            lambda: torch.amp.GradScaler.scale(scaler, w * 2),
            lambda: (w.detach() * 2).numpy() + 1,
            lambda: torch.Tensor.tolist(w.long() * 2),
            lambda: optimizer.step(),
        ):
            counter = CompileCounter()
            compiled = torch.compile(function, backend=counter)
            print([compiled() is None for _ in range(3)], counter.frame_count, counter.op_count)
    """)
