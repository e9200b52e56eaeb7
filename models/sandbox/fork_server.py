"""The children's side of a `WorkerPool`: a process that prepares once, then forks a worker for each socket it is sent.

A fork takes milliseconds and shares what was prepared, so a worker that dies is cheap to replace.
"""

import gc
import mmap
import os
import resource
import signal
import socket
from collections.abc import Callable
from contextlib import suppress

Handler = Callable[[bytes], bytes]

CPU_SECONDS = 2  # for each request, and one more for each MiB of it
MEMORY_MIB = 512

_LENGTH_BYTES = 8
_INHERITED_MEMORY_LIMIT = resource.getrlimit(resource.RLIMIT_AS)


def send_message(connection: socket.socket, message: bytes) -> None:
    connection.sendall(len(message).to_bytes(_LENGTH_BYTES) + message)


def receive_message(connection: socket.socket) -> bytes:
    """Raises ConnectionError if the other end has gone."""
    return _receive(connection, int.from_bytes(_receive(connection, _LENGTH_BYTES)))


def _receive(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:  # a signal may cut a read short
        if not (more := connection.recv(size - len(data), socket.MSG_WAITALL)):
            raise ConnectionResetError
        data += more
    return data


def limit_time(request_bytes: int) -> None:
    """Ends this worker once it has used too much processor time on a request, even in native code."""
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS + request_bytes / 2**20)


def limit_memory(extra_bytes: int) -> None:
    """Lets this worker grow by MEMORY_MIB, and so much more for a large request. Only Linux enforces such a limit."""
    inherited, hard = _INHERITED_MEMORY_LIMIT
    with suppress(FileNotFoundError), open("/proc/self/statm") as statm:
        size = int(statm.read().split()[0]) * mmap.PAGESIZE + (MEMORY_MIB << 20) + extra_bytes
        resource.setrlimit(resource.RLIMIT_AS, (size if inherited < 0 else min(size, inherited), hard))


def serve(prepare: Callable[[bytes], Handler]) -> None:
    """`prepare` gets the pool's `setup`, and returns the function with which each worker answers a request."""
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # the daemon's thread may have blocked the timer's signal
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that workers need no waiting for
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    control = socket.socket(fileno=0)
    handle = prepare(receive_message(control))
    gc.freeze()  # a collection in a worker would copy every page that it shares
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection, suppress(ConnectionError):
            try:
                is_worker = os.fork() == 0
            except OSError as error:
                send_message(connection, b"%d" % -(error.errno or 1))
                continue
            if is_worker:
                control.close()
                _work(connection, handle)


def _work(connection: socket.socket, handle: Handler) -> None:
    """The first message is the worker's pid, where a failed fork sends a negative errno."""
    try:
        with suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
            score.write("1000")  # if many workers together exhaust the machine's memory, Linux ends them first
        send_message(connection, b"%d" % os.getpid())
        while True:
            send_message(connection, handle(receive_message(connection)))
    finally:
        os._exit(0)
