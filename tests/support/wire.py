"""Drives a real daemon through its pipes or its socket, with plain dictionaries for commands and events."""

import base64
import json
import queue
import socket
import subprocess
import sys
import threading

import numpy as np

TOKEND = [sys.executable, "-P", "-m", "tokend.daemon"]
PATIENCE = 120  # seconds after which a wait counts as a hang
FINAL = ("done", "error")
# Fields for a `generate` that runs until it is cancelled, given a model with a long context.
ENDLESS = {"text": "x", "max_tokens": 10**9, "ignore_eos": True, "speculate": False}


def serve_command(model, *flags):
    """One thread on the CPU, unless `flags` say otherwise."""
    return [*TOKEND, "serve", "--model", str(model), "--device", "cpu", "--threads", "1", *map(str, flags)]


def lines(*commands):
    return b"".join(json.dumps(command).encode() + b"\n" for command in commands)


def pipe(model, script, *flags):
    """Run commands, or raw bytes, as a shell would. Returns the finished process and its final events."""
    data = script if isinstance(script, bytes) else lines(*script)
    run = subprocess.run(serve_command(model, *flags), input=data, capture_output=True, timeout=PATIENCE)
    return run, [event for event in map(json.loads, run.stdout.splitlines()) if event["event"] in FINAL]


class Peer:
    """The client's end of a stream. It numbers its commands, and keeps every event that it has read."""

    def __init__(self, reader, writer):
        self.writer = writer
        self.events = []
        self._finals = {}
        self._sent = 0
        self._inbox = queue.SimpleQueue()
        threading.Thread(target=self._read, args=(reader,), daemon=True).start()
        self.ready = self.next_event()
        assert self.ready["event"] == "ready", self.ready

    def _read(self, reader):
        try:
            with reader:
                for line in reader:
                    self._inbox.put(line)
        except ConnectionResetError:
            pass
        self._inbox.put(None)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def next_event(self):
        line = self._inbox.get(timeout=PATIENCE)
        assert line is not None, "the daemon closed its output"
        event = json.loads(line)
        self.events.append(event)
        if event["event"] in FINAL and "line" not in event:
            assert event["id"] not in self._finals, f"a second final event: {event}"
            self._finals[event["id"]] = event
        return event

    def write(self, data):
        self.writer.write(data)
        self.writer.flush()

    def send(self, op, **fields):
        """Returns the command's id."""
        self._sent += 1
        command = {"op": op, "id": self._sent, **fields}
        self.write(lines(command))
        return command["id"]

    def wait(self, id):
        """The command's `done` or `error`."""
        while id not in self._finals:
            self.next_event()
        return self._finals[id]

    def wait_for(self, kind, id):
        while not self.sent_for(kind, id):
            assert id not in self._finals, f"no {kind} event before {self._finals[id]}"
            self.next_event()

    def sent_for(self, kind, id):
        return [event for event in self.events if event["event"] == kind and event["id"] == id]

    def call(self, op, **fields):
        final = self.wait(self.send(op, **fields))
        assert final["event"] == "done", final
        return final

    def refusal(self, op, **fields):
        final = self.wait(self.send(op, **fields))
        assert final["event"] == "error", final
        return final

    def bits(self, **fields):
        """The next token's logits as sent, for exact comparison."""
        return self.call("logits", full=True, **fields)["logits"]

    def logits(self, **fields):
        return np.frombuffer(base64.b64decode(self.bits(**fields)), "<f4")


class Daemon(Peer):
    """`with Daemon(path, "--ctx", 64) as daemon: daemon.call("generate", text="Hi")`. Keywords go to Popen."""

    def __init__(self, model, *flags, **popen):
        command = serve_command(model, *flags)
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **popen)
        try:
            super().__init__(self.process.stdout, self.process.stdin)
        except BaseException:
            self.close()
            raise

    def close(self):
        self.process.kill()
        self.process.wait()
        self.process.stdin.close()


class SocketPeer(Peer):
    """A client of `serve --listen`."""

    def __init__(self, path):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.connect(str(path))
        super().__init__(self.socket.makefile("rb"), self.socket.makefile("wb"))

    def close(self):
        if not self.writer.closed:
            self.socket.shutdown(socket.SHUT_RDWR)
            self.writer.close()
            self.socket.close()
