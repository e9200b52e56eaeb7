"""A user's shell: `tokend` on PATH, and private folders for whatever it leaves behind."""

import os
import shlex
import subprocess

from wire import PATIENCE, TOKEND


class Shell:
    """As a context manager, it stops its background daemons at the end."""

    def __init__(self, folder, **variables):
        self.folder = folder
        program = folder / "bin/tokend"
        program.parent.mkdir(parents=True)
        program.write_text(f'#!/bin/sh\nexec {shlex.join(TOKEND)} "$@"\n')
        program.chmod(0o755)
        self.environment = {
            **os.environ,
            "PATH": f"{program.parent}:{os.environ['PATH']}",
            "HOME": str(folder),
            "XDG_RUNTIME_DIR": str(folder / "run"),
            "XDG_STATE_HOME": str(folder / "state"),
            "TOKEND_CACHE": str(folder / "cache"),
            "CUDA_VISIBLE_DEVICES": "",
            **variables,
        }

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.run("tokend", "stop")

    def start(self, *command, **popen):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(list(map(str, command)), cwd=self.folder, env=self.environment, **pipes | popen)

    def run(self, *command, stdin=b""):
        """The exit status, stdout and stderr."""
        process = self.start(*command)
        stdout, stderr = process.communicate(stdin, timeout=PATIENCE)
        return process.returncode, stdout.decode(), stderr.decode()

    def output(self, *command, stdin=b""):
        status, stdout, stderr = self.run(*command, stdin=stdin)
        assert status == 0, stderr
        return stdout
