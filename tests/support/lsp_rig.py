"""An editor that drives `tokend lsp` through its pipes, and a daemon whose every answer a test writes by hand."""

import json
import queue
import socket
import subprocess
import sys
import threading
import time
from types import MappingProxyType

from wire import PATIENCE, TOKEND

INLINE = {"textDocument": {"inlineCompletion": {}}}

_RELAY = """
import os, socket, sys, threading
peer = socket.socket(socket.AF_UNIX)
peer.connect(sys.argv[1])
def copy(source, target):
    while data := os.read(source, 65536):
        os.write(target, data)
    os._exit(0)
threading.Thread(target=copy, args=(0, peer.fileno())).start()
copy(peer.fileno(), 1)
"""


def position(row, column):
    return {"line": row, "character": column}


def span(first, start, last, end):
    return {"start": position(first, start), "end": position(last, end)}


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


class Editor:
    """Anything on the server's stdout that is not a message ends the reading, and so fails the test."""

    on_edit = MappingProxyType({"result": {"applied": True}})

    def __init__(self, *flags, capabilities=INLINE, settings=None, environment=None, name="test"):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen([*TOKEND, "lsp", *map(str, flags)], env=environment, **pipes)
        self.received, self._inbox, self._sent, self.version = [], queue.SimpleQueue(), 0, 0
        threading.Thread(target=self._read, daemon=True).start()
        start = {"processId": None, "rootUri": "file:///project", "initializationOptions": settings}
        start["clientInfo"] = {"name": name}
        self.offers = self.call("initialize", capabilities=capabilities, **start)["capabilities"]
        self.notify("initialized")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.stdin.close()
        self.process.wait(PATIENCE)

    def _read(self):
        with self.process.stdout as stream:
            while (header := stream.readline()).startswith(b"Content-Length: "):
                while stream.readline().strip():
                    pass
                self._inbox.put(json.loads(stream.read(int(header.split()[1]))))
        self._inbox.put(header)

    def _write(self, **message):
        body = json.dumps({"jsonrpc": "2.0", **message}, ensure_ascii=False).encode(errors="surrogateescape")
        self.process.stdin.write(b"Content-Length: %d\r\n\r\n%b" % (len(body), body))
        self.process.stdin.flush()

    def notify(self, method, **params):
        self._write(method=method, params=params)

    def send(self, method, **params):
        """Returns the request's id."""
        self._sent += 1
        self._write(id=self._sent, method=method, **({"params": params} if params else {}))
        return self._sent

    def until(self, wanted):
        """The first message that is wanted, among those received and those to come."""
        while (found := next(filter(wanted, self.received), None)) is None:
            message = self._inbox.get(timeout=PATIENCE)
            assert isinstance(message, dict), f"the server's output ended with {message!r}"
            self.received.append(message)
            if "method" in message and "id" in message:
                answer = self.on_edit if message["method"] == "workspace/applyEdit" else {"result": None}
                self._write(id=message["id"], **answer)
        return found

    def response(self, id):
        return self.until(lambda message: "method" not in message and message["id"] == id)

    def result(self, id):
        response = self.response(id)
        assert "error" not in response, response
        return response["result"]

    def call(self, method, **params):
        return self.result(self.send(method, **params))

    def heard(self, method):
        """The parameters of each such message that the server has sent by now."""
        self.call("tokend/status")
        return [message["params"] for message in self.received if message.get("method") == method]

    def warnings(self):
        return [params["message"] for params in self.heard("window/showMessage")]

    def open(self, text, name="src/main.py", language="python"):
        """Makes it the current document."""
        self.document = {"uri": f"file:///project/{name}"}
        item = {**self.document, "languageId": language, "version": self.version, "text": text}
        self.notify("textDocument/didOpen", textDocument=item)

    def close(self):
        self.notify("textDocument/didClose", textDocument=self.document)

    def edit(self, range, text):
        self.version += 1
        document, changes = {**self.document, "version": self.version}, [{"range": range, "text": text}]
        self.notify("textDocument/didChange", textDocument=document, contentChanges=changes)

    def insert(self, row, column, text):
        self.edit(span(row, column, row, column), text)

    def ask(self, row, column, explicit=False, **context):
        place = {"textDocument": self.document, "position": position(row, column)}
        context["triggerKind"] = 1 if explicit else 2
        return self.send("textDocument/inlineCompletion", **place, context=context)

    def suggestion(self, id):
        return "".join(item["insertText"] for item in self.result(id)["items"])

    def actions(self, range, diagnostics=(), **context):
        context["diagnostics"] = list(diagnostics)
        return self.call("textDocument/codeAction", textDocument=self.document, range=range, context=context)


class StandIn:
    """Plays the daemon for a server that was given `flags`, so that a test decides what is written, and when."""

    def __init__(self, path, features=("infill", "chat"), context=8192):
        self.flags = ["--daemon", sys.executable, "-S", "-c", _RELAY, path]
        self.commands = []  # all that have arrived
        self.hold_prefills = False
        self._model = {"name": "stand-in", "family": "llama", "vocab": 1, "context": context}
        self._features, self._inbox, self._writing = features, queue.SimpleQueue(), threading.Lock()
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(path))
        self._listener.listen()
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self):
        with self._listener:
            self._peer, _ = self._listener.accept()
        about = {"protocol": 1, "version": "0", "device": "cpu", "pid": 1, "features": self._features}
        self.send(event="ready", model=self._model, **about)
        with self._peer, self._peer.makefile("rb") as lines:
            for command in map(json.loads, lines):
                self.commands.append(command)
                if command["op"] in ("drop", "cancel") or (command["op"] == "prefill" and not self.hold_prefills):
                    self.end(command)
                self._inbox.put(command)

    def send(self, **event):
        with self._writing:
            self._peer.sendall(json.dumps(event).encode() + b"\n")

    def next(self, op):
        while (command := self._inbox.get(timeout=PATIENCE))["op"] != op:
            pass
        return command

    def count(self, op):
        return sum(command["op"] == op for command in self.commands)

    def write(self, command, text):
        self.send(event="token", id=command["id"], token=0, text=text)

    def end(self, command, **fields):
        self.send(event="done", id=command["id"], **fields)

    def answer(self, text, finish="stop"):
        """Answers the next `generate`, and returns it."""
        self.write(command := self.next("generate"), text)
        self.end(command, finish=finish)
        return command
