"""Hearing of a signal while the main thread waits in C, where Python runs no handler."""

import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Collection
from typing import ClassVar

CHECK_INTERVAL = 0.05


class Watchdog:
    """Once one of `signals` arrives, a thread calls `check(signal, time of arrival)` until it is closed."""

    _open: ClassVar[set["Watchdog"]] = set()

    def __init__(self, signals: Collection[int], check: Callable[[int, float], None]) -> None:
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        self._earlier = signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, args=(signals, check), daemon=True)
        self._thread.start()
        self._open.add(self)

    def close(self) -> None:
        signal.set_wakeup_fd(self._earlier)
        self._closed.set()
        self._writer.shutdown(socket.SHUT_WR)
        self._thread.join()
        self._writer.close()
        self._reader.close()
        self._open.discard(self)

    def _watch(self, signals: Collection[int], check: Callable[[int, float], None]) -> None:
        while (received := self._reader.recv(1)) and received[0] not in signals:
            pass
        arrived = time.monotonic()
        while received and not self._closed.wait(CHECK_INTERVAL):
            check(received[0], arrived)

    @classmethod
    def _leave_to_parent(cls) -> None:
        """A signal to a forked child is not one to this process."""
        if cls._open:
            signal.set_wakeup_fd(-1)
            cls._open.clear()


if os.name == "posix":
    os.register_at_fork(after_in_child=Watchdog._leave_to_parent)
