"""Other tests trust `PYTHON` to behave as an interpreter does."""

import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.forkserver import PYTHON, call

PROGRAM = """
import atexit, os, sys
atexit.register(print, "end")
print(__name__, sys.argv[1:], os.getcwd(), os.environ["WORD"], input())
print("note", file=sys.stderr)
"""


@pytest.mark.parametrize("ending", ["", "sys.exit(3)", "sys.exit('why')", "raise LookupError('why')"])
@pytest.mark.parametrize("form", ["-c", "-m", "file"])
def test_a_program_sees_and_leaves_what_it_does_in_an_interpreter(form, ending):
    Path("program.py").write_text(PROGRAM + ending)
    start = {"-c": ["-c", PROGRAM + ending], "-m": ["-m", "program"], "file": ["program.py"]}[form]
    options = {"input": "typed\n", "env": os.environ | {"WORD": "é"}, "capture_output": True, "text": True}
    forked, fresh = (
        subprocess.run([python, *start, "a b"], **options) for python in (PYTHON, sys.executable)
    )
    assert (forked.returncode, forked.stdout) == (fresh.returncode, fresh.stdout)
    assert forked.stderr.splitlines()[-1] == fresh.stderr.splitlines()[-1]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_reaches_the_program(number):
    with subprocess.Popen(
        [PYTHON, "-u", "-c", "print(); import time; time.sleep(60)"], stdout=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        child.send_signal(number)
        assert child.communicate(timeout=30)[0] == b""
        assert child.returncode == -number


def test_a_function_runs_in_another_process():
    pid, total = call(lambda a, b: (os.getpid(), a + b), 1, 2)
    assert pid != os.getpid()
    assert total == 3


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the server")
@pytest.mark.usefixtures("forked_python")
def test_spawned_processes_have_lightning_imported():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(eval, ["'lightning' in __import__('sys').modules"])
