"""Stands for a program that runs in a fork of the server in `forkserver.py`. It must start fast."""

import marshal
import os
import signal
import socket
import sys

PASSED_ON = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2]

# The listing has a descriptor of its own, which is closed by the time of the check.
descriptors = [int(name) for name in os.listdir("/proc/self/fd") if os.path.lexists(f"/proc/self/fd/{name}")]
job = marshal.dumps(
    {
        "arguments": sys.argv[2:],
        "folder": os.getcwd(),
        "variables": dict(os.environ),
        "cores": os.sched_getaffinity(0),
        "descriptors": descriptors,
    }
)
server = socket.socket(socket.AF_UNIX)
server.connect(sys.argv[1])
socket.send_fds(server, [b"%8d" % len(job)], descriptors)
server.sendall(job)
for number in PASSED_ON:
    signal.signal(number, lambda number, _: server.send(bytes([number])))
for descriptor in descriptors:
    os.close(descriptor)  # A pipe must end when the program closes it.

code = int(server.recv(8))
if code < 0:
    if -code != signal.SIGKILL:
        signal.signal(-code, signal.SIG_DFL)
    signal.raise_signal(-code)
os._exit(code)
