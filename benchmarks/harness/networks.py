"""Bad links for the actor's benchmarks: one that can be cut, and a slow one that loses packets."""

import fcntl
import os
import random
import select
import socket
import struct
import subprocess
import threading
import time
from collections import deque
from contextlib import suppress

HOST, LEARNER_HOST, ACTOR_HOST = "127.0.0.1", "10.77.0.1", "10.77.0.2"
TUNSETIFF, TUN_WITHOUT_HEADER = 0x400454CA, 0x1001


def free_port() -> int:
    with socket.create_server((HOST, 0)) as probe:
        return probe.getsockname()[1]


class Cable(threading.Thread):
    """Passes TCP connections from `port` on to `target`. While it is `cut`, they break and new ones fail."""

    def __init__(self, target: int) -> None:
        super().__init__(daemon=True)
        self._listener, self._target, self.cut = socket.create_server((HOST, 0)), target, False
        self.port = self._listener.getsockname()[1]

    def run(self) -> None:
        while True:
            threading.Thread(target=self._carry, args=(self._listener.accept()[0],), daemon=True).start()

    def _carry(self, near: socket.socket) -> None:
        with suppress(OSError), near, socket.create_connection((HOST, self._target)) as far:
            while True:
                for source in select.select([near, far], [], [])[0]:
                    if not (data := source.recv(2**16)) or self.cut:  # The data in flight is lost.
                        return
                    (far if source is near else near).sendall(data)


def lossy_namespace(delay: float, loss: float, seed: int) -> tuple[list[str], subprocess.Popen[bytes]]:
    """A new network namespace, joined to this process's by a link that delays and drops IP packets each way.

    Returns the beginning of a command that runs in it, and the process that holds it open. Call it in a
    namespace of your own. The link is a pair of TUN devices, since not every kernel has netem.
    """
    holder = subprocess.Popen(
        ["unshare", "--net", "sh", "-c", "echo; cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    holder.stdout.readline()
    inside, ends = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"], []
    for name, prefix, host in (("learner", [], LEARNER_HOST), ("actor", inside, ACTOR_HOST)):
        ends.append(os.open("/dev/net/tun", os.O_RDWR))
        fcntl.ioctl(ends[-1], TUNSETIFF, struct.pack("16sH", name.encode(), TUN_WITHOUT_HEADER))
        if prefix:
            subprocess.run(["ip", "link", "set", "dev", name, "netns", str(holder.pid)], check=True)
        subprocess.run([*prefix, "ip", "address", "add", f"{host}/24", "dev", name], check=True)
        subprocess.run([*prefix, "ip", "link", "set", "dev", name, "up"], check=True)
    threading.Thread(target=_relay, args=(ends, delay, loss, random.Random(seed)), daemon=True).start()
    return inside, holder


def _relay(ends: list[int], delay: float, loss: float, rng: random.Random) -> None:
    on_the_way: deque[tuple[float, int, bytes]] = deque()
    with suppress(OSError):  # The other namespace has ended.
        while True:
            wait = max(on_the_way[0][0] - time.monotonic(), 0) if on_the_way else None
            for end in select.select(ends, [], [], wait)[0]:
                packet = os.read(end, 2**16)
                if rng.random() >= loss:
                    on_the_way.append((time.monotonic() + delay, sum(ends) - end, packet))
            while on_the_way and on_the_way[0][0] <= time.monotonic():
                os.write(*on_the_way.popleft()[1:])
