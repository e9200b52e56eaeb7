"""A user's shell: `tokend` on PATH, and private folders for whatever it leaves behind."""

import codecs
import fcntl
import os
import pty
import select
import shlex
import struct
import subprocess
import termios
import time

import pyte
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

    def terminal(self, *command, **popen):
        """Runs a command on a pseudo-terminal, but for the streams that `popen` sends elsewhere."""
        return Terminal(self, command, popen)

    def run(self, *command, stdin=b""):
        """The exit status, stdout and stderr."""
        process = self.start(*command)
        stdout, stderr = process.communicate(stdin, timeout=PATIENCE)
        return process.returncode, stdout.decode(), stderr.decode()

    def output(self, *command, stdin=b""):
        status, stdout, stderr = self.run(*command, stdin=stdin)
        assert status == 0, stderr
        return stdout


class Terminal:
    """A user at a real pseudo-terminal, whose screen pyte draws. It is tall enough that nothing scrolls away."""

    ROWS, COLUMNS = 300, 200

    def __init__(self, shell, command, popen):
        self.raw = b""  # all that the program has written
        self.screen = pyte.Screen(self.COLUMNS, self.ROWS)
        self.screen.write_process_input = self.type  # answers questions such as where the cursor is
        self._stream, self._decoder = pyte.Stream(self.screen), codecs.getincrementaldecoder("utf-8")("replace")
        self._ours, theirs = pty.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", self.ROWS, self.COLUMNS, 0, 0))
        # In a new session, the first terminal that is opened becomes the one whose Ctrl-C is a signal.
        # Python is what starts the command, as the tests may have been started with SIGINT ignored.
        launch = "import os, signal, sys; os.close(os.open(sys.argv[1], os.O_RDWR)); " + (
            "signal.signal(signal.SIGINT, signal.SIG_DFL); os.execvp(sys.argv[2], sys.argv[2:])"
        )
        streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs} | popen
        words = [TOKEND[0], "-ISc", launch, os.ttyname(theirs), "env", "-u", "NO_COLOR", "TERM=xterm", *command]
        self.process = shell.start(*words, start_new_session=True, **streams)
        self._theirs = theirs  # kept open, so that output can be read after the program has ended

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()
        os.close(self._ours)
        os.close(self._theirs)

    @property
    def lines(self):
        """What is on the screen, down to the last line that is not blank."""
        rows = [self.screen.buffer[row] for row in range(max(self.screen.buffer, default=-1) + 1)]
        drawn = ["".join(row[column].data for column in range(max(row, default=-1) + 1)).rstrip() for row in rows]
        return "\n".join(drawn).rstrip().split("\n")

    @property
    def text(self):
        return "\n".join(self.lines)

    @property
    def is_raw(self):
        """Whether a line editor is reading the keys."""
        return not termios.tcgetattr(self._theirs)[3] & termios.ICANON

    def type(self, keys):
        os.write(self._ours, keys if isinstance(keys, bytes) else keys.encode())

    def until(self, condition):
        give_up = time.monotonic() + PATIENCE
        while not condition():
            ended = self.process.poll() is not None
            assert self._read() or condition() or not ended, f"it ended, and the screen shows:\n{self.text}"
            assert time.monotonic() < give_up, f"the screen shows:\n{self.text}"

    def expect(self, text):
        self.until(lambda: text in self.text)

    def wait(self):
        """The exit status, once all the output is on the screen."""
        self.until(lambda: self.process.poll() is not None)
        while self._read():
            pass
        return self.process.returncode

    def _read(self):
        if not select.select([self._ours], [], [], 0.05)[0]:
            return False
        data = os.read(self._ours, 1 << 16)
        self.raw += data
        self._stream.feed(self._decoder.decode(data))
        return True
