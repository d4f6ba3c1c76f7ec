"""`PYTHON` stands for `sys.executable`, and starts without the seconds that importing Lightning takes.

It is a small proxy (`forkserver_proxy.py`). The program runs in a fork of a server that has done the imports,
with the proxy's arguments, folder, variables and open files. The proxy passes signals on, and ends as the
program ends. Only Linux forks safely after these imports: elsewhere `PYTHON` is `sys.executable`.

A test needs `sys.executable` if it checks what is imported, or sets a variable that is read during an import.
"""

import atexit
import contextlib
import fcntl
import importlib
import marshal
import os
import pickle
import runpy
import shlex
import shutil
import signal
import socket
import socketserver
import subprocess
import sys
import tempfile
import threading
import types
import uuid
from pathlib import Path

import cloudpickle

FOLDER = Path(tempfile.gettempdir(), f"forkserver-{uuid.uuid4().hex[:12]}")
PYTHON = str(FOLDER / "python") if sys.platform == "linux" else sys.executable


def call(function, *arguments, timeout=120, **options):
    """The result of `function(*arguments)` in a process of its own. `options` go to `subprocess.run`."""
    with tempfile.NamedTemporaryFile() as result:
        job = cloudpickle.dumps((function, arguments))
        subprocess.run([PYTHON, __file__, result.name], input=job, check=True, timeout=timeout, **options)
        return pickle.load(result)


def start():
    """Forks the server, and returns what stops it. Call it after the imports and before any test."""
    if sys.platform != "linux":
        return lambda: None
    FOLDER.mkdir(mode=0o700)
    address = str(FOLDER / "socket")
    proxy = [sys.executable, "-IS", str(Path(__file__).with_name("forkserver_proxy.py")), address]
    Path(PYTHON).write_text(f'#!/bin/sh\nexec {shlex.join(proxy)} "$@"\n')
    Path(PYTHON).chmod(0o700)
    with _Server(address, _Monitor) as server:
        pid = os.fork()
        if pid == 0:
            try:
                server.serve_forever()
            finally:
                os._exit(0)

    def stop():
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        shutil.rmtree(FOLDER)

    return stop


class _Server(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    request_queue_size = 32
    parent = os.getpid()

    def service_actions(self):
        super().service_actions()
        if os.getppid() != self.parent:
            shutil.rmtree(FOLDER)
            sys.exit()


class _Monitor(socketserver.BaseRequestHandler):
    """Runs in a fork of the server. It forks the program, and tells the proxy how that ended."""

    def handle(self):
        self.server.socket.close()
        size, descriptors, _, _ = socket.recv_fds(self.request, 8, 200)
        job = marshal.loads(self.request.recv(int(size), socket.MSG_WAITALL))
        pid = os.fork()
        if pid == 0:
            self.request.close()
            _take_files(dict(zip(job["descriptors"], descriptors, strict=True)))
            _take_state(job)
            _run_and_exit(job["arguments"])
        for descriptor in descriptors:
            os.close(descriptor)
        threading.Thread(target=self.pass_signals, args=[pid], daemon=True).start()
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        with contextlib.suppress(BrokenPipeError):
            self.request.sendall(str(code).encode())

    def pass_signals(self, pid):
        with contextlib.suppress(OSError):
            while number := self.request.recv(1):
                os.kill(pid, number[0])
            os.kill(pid, signal.SIGKILL)  # The proxy was killed.


def _take_files(received):
    """Gives each received file the number that it has in the proxy."""
    moved = {number: fcntl.fcntl(file, fcntl.F_DUPFD, max(received) + 1) for number, file in received.items()}
    for file in received.values():
        os.close(file)
    for number, file in moved.items():
        os.dup2(file, number)
        os.close(file)


def _take_state(job):
    os.setsid()
    os.chdir(job["folder"])
    os.sched_setaffinity(0, job["cores"])
    os.environ.clear()
    os.environ.update(job["variables"])
    for name in [name for name in sys.modules if name.startswith("tests.") and name != __name__]:
        del sys.modules[name]  # A conftest may read the program's variables as it is imported.
    sys.executable = PYTHON
    sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115
    sys.stderr = open(2, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    signal.signal(signal.SIGINT, signal.default_int_handler)
    rank_zero = importlib.import_module("lightning.fabric.utilities.rank_zero")
    rank_zero.rank_zero_only.rank = rank_zero._get_rank() or 0  # Lightning reads it once, on import.


def _run_and_exit(arguments):
    """Ends as an interpreter does, but never returns into the frames of the process that was forked."""
    code = 0
    try:
        _run(arguments)
    except SystemExit as stop:
        code = stop.code or 0
        if not isinstance(code, int):
            print(code, file=sys.stderr)
            code = 1
    except BaseException as error:
        sys.excepthook(*sys.exc_info())
        code = 130 if isinstance(error, KeyboardInterrupt) else 1
    try:
        threading._shutdown()
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(code)


def _run(arguments):
    while arguments[0] in ("-B", "-u"):  # multiprocessing passes on the flags of its interpreter.
        if arguments.pop(0) == "-u":
            sys.stdout.reconfigure(line_buffering=True)
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if arguments[0] == "-c":
        sys.argv = ["-c", *arguments[2:]]
        sys.path.insert(0, "")
        exec(arguments[1], vars(main))
    elif arguments[0] == "-m":
        sys.argv = arguments[1:]
        sys.path.insert(0, os.getcwd())
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        sys.path.insert(0, str(Path(arguments[0]).resolve().parent))
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    function, arguments = pickle.load(sys.stdin.buffer)
    Path(sys.argv[1]).write_bytes(cloudpickle.dumps(function(*arguments)))
