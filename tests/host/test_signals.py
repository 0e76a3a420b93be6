"""A signal reaches the program of `whynan run` once, as if the launcher were not there."""

import contextlib
import os
import select
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from harness import TIMEOUT, WHYNAN, script

import whynan

# Reports each signal. A real-time one is queued, so a second copy cannot merge with the first.
LISTENER = """
    import os, signal, sys
    numbers = {signal.SIGINT, signal.SIGALRM, signal.SIGXCPU, signal.SIGRTMIN, signal.SIGRTMAX}
    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    if "own-group" in sys.argv:
        os.setpgrp()
    print(os.getpid(), flush=True)
    while (number := signal.sigwait(numbers)) != signal.SIGRTMAX:
        print(int(number), flush=True)
"""


@contextlib.contextmanager
def launched(body, *words, **options):
    """The launcher, which leads a process group, and the program's process."""
    launcher = subprocess.Popen(
        [WHYNAN, "run", script(body, prelude=""), *words],
        stdout=subprocess.PIPE,
        preexec_fn=os.setpgrp,
        **options,
    )
    try:
        yield launcher, int(launcher.stdout.readline())
    finally:
        launcher.kill()
        launcher.communicate(timeout=TIMEOUT)


def signals_seen(launcher):
    launcher.send_signal(signal.SIGRTMAX)  # the last to be passed on
    return [int(line) for line in launcher.stdout]


def children_of(process):
    return [int(word) for word in Path(f"/proc/{process}/task/{process}/children").read_text().split()]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGALRM, signal.SIGXCPU, signal.SIGRTMIN])
def test_a_signal_to_the_launcher_is_passed_on(number):
    with launched(LISTENER) as (launcher, _):
        launcher.send_signal(number)
        assert signals_seen(launcher) == [number]


@pytest.mark.parametrize("words", [(), ("own-group",)])
def test_a_signal_to_the_group_arrives_once(words):
    with launched(LISTENER, *words) as (launcher, _):
        for _ in range(3):
            os.killpg(launcher.pid, signal.SIGRTMIN)
        assert signals_seen(launcher) == [signal.SIGRTMIN] * 3


def test_a_signal_to_each_process_of_the_job_arrives_once():
    with launched(LISTENER) as (launcher, _):
        for process in [*children_of(launcher.pid), launcher.pid]:
            os.kill(process, signal.SIGRTMIN)
        assert signals_seen(launcher) == [signal.SIGRTMIN]


@pytest.mark.parametrize("word", [b"program.py", b"\0run\0"])
def test_a_signal_to_those_with_a_word_in_their_command_arrives_once(word):
    with launched(LISTENER) as (launcher, _):
        launcher.send_signal(signal.SIGALRM)  # by the time that this is passed on, all have their names
        launcher.stdout.readline()
        for process in [*children_of(launcher.pid), launcher.pid]:
            if word in Path(f"/proc/{process}/cmdline").read_bytes():
                os.kill(process, signal.SIGRTMIN)
        assert signals_seen(launcher) == [signal.SIGRTMIN]


def test_killing_the_launcher_leaves_no_process():
    with launched(LISTENER) as (launcher, _):
        handles = [os.pidfd_open(child) for child in children_of(launcher.pid)]
        launcher.kill()
        assert handles and all(select.select([handle], [], [], TIMEOUT)[0] for handle in handles)


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_the_launcher_stops_and_goes_on_with_the_program(send):
    with launched(LISTENER) as (launcher, program):
        send(launcher.pid, signal.SIGTSTP)
        assert os.WSTOPSIG(os.waitpid(launcher.pid, os.WUNTRACED)[1]) == signal.SIGTSTP
        assert "State:\tT" in Path(f"/proc/{program}/status").read_text()
        send(launcher.pid, signal.SIGCONT)
        assert signals_seen(launcher) == []


def test_the_launcher_dies_of_the_signal_that_ended_the_program():
    with launched("import os, time; print(os.getpid(), flush=True); time.sleep(600)") as (launcher, _):
        launcher.terminate()
        assert launcher.wait(TIMEOUT) == -signal.SIGTERM


def test_ignored_and_blocked_signals_are_inherited():
    def prepare():
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])

    show = ["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]
    package = Path(whynan.__file__).parent
    environment = {**os.environ, "WHYNAN_PYTHON": sys.executable, "WHYNAN_PACKAGE": str(package)}
    plain, watched = (
        subprocess.run(words, stdout=subprocess.PIPE, preexec_fn=prepare, env=environment).stdout
        for words in (show, [package / "_native" / "whynan", "run", "--", *show])
    )
    assert plain and watched == plain
