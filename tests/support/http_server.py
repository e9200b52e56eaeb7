"""A real `tokend http` on a free port of loopback, with background daemons of its own."""

import http.client
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from wire import PATIENCE, TOKEND, SocketPeer


def eventually(condition):
    """Waits for a function to give something true, and returns that."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


def events_of(body):
    """The JSON of each server-sent event."""
    return [json.loads(data) for data in re.findall(rb"^data: (\{.*)$", body, re.MULTILINE)]


class HttpServer:
    """`with HttpServer("--model", path) as server: server.openai().chat...`

    `constants` replaces those of the server's modules, as in {"limits.IDLE_SECONDS": 1}.
    """

    def __init__(self, *flags, env=None, constants=None):
        self._folder = Path(tempfile.mkdtemp())  # short, as a socket's path must be
        self.env = {**os.environ, "XDG_RUNTIME_DIR": str(self._folder), "XDG_CONFIG_HOME": str(self._folder)}
        self.env |= env or {}
        self._log = self._folder / "stderr"
        self._clients = []
        program = TOKEND
        if constants:
            steps = [f"from tokend.daemon.http import {n.split('.')[0]}; {n} = {v!r}" for n, v in constants.items()]
            program = [sys.executable, "-P", "-c", "; ".join([*steps, "from tokend.daemon.cli import main; main()"])]
        command = [*program, "http", "--port", "0", "--device", "cpu", "--threads", "1", *map(str, flags)]
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(command, env=self.env, stdin=subprocess.DEVNULL, stderr=log)
        try:
            self.url, host, port = eventually(self._address).groups()
        except BaseException:
            self.close()
            raise
        self.address = host.strip("[]"), int(port)

    def _address(self):
        assert self.process.poll() is None, self.stderr()
        return re.search(r"listening on (http://(.*):(\d+))\n", self.stderr())

    def stderr(self):
        return self._log.read_text()

    def openai(self, api_key="unused"):
        import openai

        http_client = openai.DefaultHttpxClient(trust_env=False)  # so that no proxy of the environment is used
        self._clients.append(http_client)
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=api_key, max_retries=0, http_client=http_client)

    def anthropic(self, api_key="unused"):
        import anthropic

        http_client = anthropic.DefaultHttpxClient(trust_env=False)
        self._clients.append(http_client)
        return anthropic.Anthropic(base_url=self.url, api_key=api_key, max_retries=0, http_client=http_client)

    def send(self, path, body=None, headers=None, method=None):
        """Returns the connection, whose `getresponse` waits for the answer. `body` is JSON, or bytes as they are."""
        connection = http.client.HTTPConnection(*self.address, timeout=PATIENCE)
        self._clients.append(connection)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        return connection

    def fetch(self, path, body=None, headers=None, method=None):
        """The status, and the JSON or the list of events."""
        connection = self.send(path, body, headers, method)
        response = connection.getresponse()
        data = response.read()
        connection.close()
        streamed = response.headers["content-type"].startswith("text/event-stream")
        return response.status, events_of(data) if streamed else json.loads(data)

    def connect(self):
        self._clients.append(connection := socket.create_connection(self.address, PATIENCE))
        return connection

    def sockets(self):
        """Those of the background daemons that are running."""
        return sorted(self._folder.glob("tokend/*.sock"))

    def daemon(self):
        """A client of the one background daemon."""
        [path] = self.sockets()
        return SocketPeer(path)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        for client in self._clients:
            client.close()
        self.process.kill()
        self.process.wait()
        subprocess.run([*TOKEND, "stop"], env=self.env, capture_output=True, timeout=PATIENCE)
        shutil.rmtree(self._folder)
