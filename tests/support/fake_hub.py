"""As much of Hugging Face's server as its library needs for downloads."""

import hashlib
import json
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "0" * 40


def start_of(path, count):
    with open(path, "rb") as file:
        return file.read(count)


class HubHandler(BaseHTTPRequestHandler):
    """Serves the folders under `server.root` as repositories."""

    def do_GET(self):
        self.server.requests += 1
        path = unquote(urlsplit(self.path).path).removeprefix("/api/models")
        _, owner, name, action, _, *rest = [*path.split("/"), "", ""]
        repository = self.server.root / owner / name
        files = {str(file.relative_to(repository)): file for file in repository.rglob("*") if file.is_file()}
        if action == "resolve" and files:
            name = "/".join(filter(None, rest))
            if "Range" in self.headers:
                self.send_start(name, files[name])
                return
            self.server.fetched.add(name)
            body = files[name].read_bytes()
        elif action == "tree" and files:
            body = json.dumps(
                [
                    {
                        "type": "file",
                        "path": key,
                        "size": file.stat().st_size,
                        "oid": hashlib.sha1(start_of(file, 1 << 22)).hexdigest(),
                    }
                    for key, file in files.items()
                ]
            ).encode()
        else:
            body = json.dumps({"id": name, "sha": COMMIT, "siblings": [{"rfilename": key} for key in files]}).encode()
        self.send_response(200 if files else 404)
        for header in (
            ("Content-Length", len(body)),
            ("ETag", hashlib.sha1(body).hexdigest()),
            ("X-Repo-Commit", COMMIT),
        ):
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            half = len(body) // 2
            with suppress(ConnectionError):
                self.wfile.write(body[:half])
                if action == "resolve" and name == self.server.held:
                    self.server.release.wait()
                self.wfile.write(body[half:])

    do_HEAD = do_GET

    def send_start(self, name, file):
        """As much as the client will take. A mirror sends the whole file, whatever range was asked for."""
        size = file.stat().st_size
        count = size if self.server.is_mirror else min(size, int(self.headers["Range"].partition("bytes=0-")[2]) + 1)
        self.send_response(200 if self.server.is_mirror else 206)
        self.send_header("Content-Length", count)
        if not self.server.is_mirror:
            self.send_header("Content-Range", f"bytes 0-{count - 1}/{size}")
        self.end_headers()
        with open(file, "rb") as content, suppress(ConnectionError):
            for done in range(0, count, 1 << 16):
                self.server.sent[name] += self.wfile.write(content.read(min(1 << 16, count - done)))

    def log_message(self, *_):
        pass


@contextmanager
def serving_hub(folder):
    """`variables` point a process at it, with an empty cache. The file `held` stops half way, until `release`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.root, server.fetched, server.requests = folder / "hub", set(), 0
        server.sent, server.is_mirror = Counter(), False
        server.held, server.release = None, threading.Event()
        server.variables = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(folder / "hf"),
            "HF_HUB_CACHE": str(folder / "hf/hub"),
            "HF_HUB_OFFLINE": "0",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.release.set()
            server.shutdown()
