"""Closing the robot once, also on a signal, and if its step or reset never returns."""

import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from lightning_sac.envs.vector import Environments

STUCK_SECONDS, INTERRUPTED_SECONDS, POLL_SECONDS = 8.0, 4.0, 0.1
"""How long a step may go on when the actor must end, and how long once it has been interrupted."""


class Closer(ExitStack):
    """Inside it, SIGTERM and SIGHUP end the main thread by an exception, unless the robot is being closed."""

    def __init__(self) -> None:
        super().__init__()
        self._closing, self._lock = threading.Event(), threading.Lock()
        self._takes_signals = os.name == "posix" and threading.current_thread() is threading.main_thread()
        for number in (signal.SIGTERM, signal.SIGHUP) if self._takes_signals else ():
            if signal.getsignal(number) != signal.SIG_IGN:  # As SIGHUP is under nohup.
                self.callback(signal.signal, number, signal.signal(number, self._exit))

    def close_robot(self, envs: Environments) -> None:
        with self._lock:
            if not self._closing.is_set():
                self._closing.set()
                envs.close()

    def watch(self, envs: Environments, must_end: Callable[[], bool]) -> None:
        """In a thread of its own. If not even a signal frees the actor, it closes the robot from here."""
        while not must_end():
            if self._closing.wait(POLL_SECONDS):
                return
        if not self._closing.wait(STUCK_SECONDS) and self._takes_signals:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
            self._closing.wait(INTERRUPTED_SECONDS)
        self.close_robot(envs)

    def _exit(self, number: int, _: Any) -> None:
        if not self._closing.is_set():
            sys.exit(128 + number)
