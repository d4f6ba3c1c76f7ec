"""Calls a function in a fresh process: on given cores, with empty caches, on a frozen copy of the code."""

import compileall
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[2]
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS")
CACHE_VARIABLES = ("NUMBA_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "XDG_CACHE_HOME")


class RunFailed(Exception):
    """The process ended with an error."""


class Code(NamedTuple):
    folder: Path
    revision: str


def git(*arguments: str) -> subprocess.CompletedProcess[bytes]:
    return subprocess.run(["git", "-C", ROOT, *arguments], capture_output=True)


def is_revision(name: str) -> bool:
    return git("rev-parse", "--verify", "--quiet", f"{name}^{{commit}}").returncode == 0


@contextmanager
def frozen(revision: str | None = None) -> Iterator[Code]:
    """A copy of the working tree, or of a revision's package, so that edits do not reach a list of runs."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        package, others = ["lightning_sac", "configs"], ["benchmarks", "examples"]
        if revision:
            archive = git("archive", revision, *package)
            archive.check_returncode()
            subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        for part in others if revision else others + package:
            shutil.copytree(ROOT / part, folder / part, ignore=shutil.ignore_patterns("__pycache__"))
        compileall.compile_dir(folder, quiet=1)  # As pip does on installing.
        described = git("describe", "--always", "--exclude=*", revision or "--dirty")
        yield Code(folder, described.stdout.decode().strip())


def allowed_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def pinned_to(cores: Sequence[int]) -> Callable[[], None] | None:
    """For `preexec_fn`. Only Linux can pin a process. JAX sizes its pool by the cores that it may use."""
    if not hasattr(os, "sched_setaffinity"):
        return None
    return lambda: os.sched_setaffinity(0, cores)


@contextmanager
def busy_process(cores: Sequence[int]) -> Iterator[None]:
    """Another process that keeps one of these cores busy."""
    process = subprocess.Popen([sys.executable, "-c", "while True: pass"], preexec_fn=pinned_to(cores))
    try:
        yield
    finally:
        process.kill()
        process.wait()


def call(
    function: str,
    arguments: dict[str, Any],
    code: Code,
    cores: Sequence[int],
    threads: int | None = 1,
    python: str = sys.executable,
    cache: Path | None = None,
) -> Any:
    """What `module:function` returns. Arguments and result travel as JSON, and paths as strings.

    `threads=None` leaves the number of threads to the libraries. Calls that share a `cache` folder find what
    earlier ones compiled.
    """
    unset = (*THREAD_VARIABLES, "JAX_COMPILATION_CACHE_DIR")
    variables = {name: value for name, value in os.environ.items() if name not in unset}
    if threads:
        variables |= dict.fromkeys(THREAD_VARIABLES, str(threads))
    variables["PYTHONPATH"] = os.pathsep.join([str(code.folder), str(code.folder / "benchmarks")])
    # A progress bar's output is discarded, but it must be drawn as on a terminal.
    variables |= {"TTY_COMPATIBLE": "1", "TTY_INTERACTIVE": "1"}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # Every run pays for compiling, as a user's first does. None pays for matplotlib's list of fonts.
        variables |= {key: str((cache or folder) / key.lower()) for key in CACHE_VARIABLES}
        variables.setdefault("MPLCONFIGDIR", str(Path.home() / ".cache" / "matplotlib"))
        job = {"function": function, "arguments": arguments, "code": str(code.folder)}
        python = os.path.abspath(shutil.which(python) or python)
        command = [python, "-m", "harness.worker", json.dumps(job, default=os.fspath)]
        variables["BENCHMARK_LAUNCHED"] = repr(time.time())
        process = subprocess.run(
            command,
            cwd=folder,
            env=variables,
            preexec_fn=pinned_to(cores),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )
        if process.returncode or not (folder / "result.json").exists():
            raise RunFailed(f"{function} ended with {process.returncode}:\n{process.stderr[-3000:]}")
        return json.loads((folder / "result.json").read_text())
