"""The slow path of environment.sh: bring the environment up to date, then become the command that was asked for.

It runs before anything is installed, so it uses the standard library alone.
"""

import fcntl
import hashlib
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO

ROOT = Path(__file__).resolve().parents[2]
LOCK_FILE = ROOT / "requirements.lock"
KERNELS = ROOT / "kernels/cpu"
ENVIRONMENTS = ROOT / ".venv-tokend"
PACKAGES = ("daemon", "models", "kernels")
TORCH_CUDA, TORCH_DRIVER = (13, 0), 580  # what the locked torch is built for, and NVIDIA's first driver that runs it


class SetUpFailed(Exception):
    pass


def say(message: str) -> None:
    print(f"tokend: {message}", file=sys.stderr, flush=True)


def requirements() -> dict[str, list[str]]:
    """By need."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    extras = settings["project"]["optional-dependencies"]
    added = {
        "base": [],
        "torch": [name for name in extras["gpu"] if name.startswith("torch")],
        "interpreter": extras["gpu"],
        "gpu": extras["gpu"],
        "test": extras["gpu"] + [name for name in extras["test"] if name != "tokend[gpu]"],
        "bench": extras["bench"],
    }
    base = [*settings["build-system"]["requires"], *settings["project"]["dependencies"]]
    return {need: base + names for need, names in added.items()}


def check_gpu() -> None:
    """Before several GB are installed for it."""
    driver = runpy.run_path(str(ROOT / "kernels/gpu/driver.py"))
    causes = [driver["obstacle"](index) for index in range(max(1, driver["count_gpus"]()))]
    if all(causes):
        raise SetUpFailed(causes[0])
    if (cuda := driver["card"](0).cuda) < TORCH_CUDA:
        has, needs = map(driver["dotted"], (cuda, TORCH_CUDA))
        raise SetUpFailed(f"NVIDIA's driver runs CUDA {has}, and torch needs {needs} (driver {TORCH_DRIVER} or later)")


def digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()


def holds(stamp: Path, content: str) -> bool:
    return stamp.exists() and stamp.read_bytes() == os.fsencode(content + "\n")


def mark(stamp: Path, content: str) -> None:
    stamp.write_bytes(os.fsencode(content + "\n"))


def remove_outdated(stamps: Iterable[Path], content: str) -> None:
    for stamp in stamps:
        if not holds(stamp, content):
            stamp.unlink()


class Environment:
    """A virtual environment whose steps each leave a stamp once they are whole. Use it while holding `lock`."""

    def __init__(self, folder: Path, lock: IO[bytes]) -> None:
        self.folder = folder
        self.lock = lock
        self.python = folder / "bin/python"
        self.intact = folder / "intact"  # absent while pip works, as pip cannot mend what a kill leaves

    def update(self, need: str, signature: str) -> None:
        # The environments share the compiled kernels, so none that was ready for other sources still is.
        remove_outdated(self.folder.parent.glob("*/ready.*"), signature)
        if not (holds(self.intact, str(ROOT)) and self.python.exists()):
            self.create()
        self.install(need)
        self.compile()
        mark(self.folder / f"ready.{need}", signature)

    def create(self) -> None:
        say(f"creating {self.folder}")
        self.run(
            [sys.executable, "-I", "-m", "venv", "--clear", self.folder],
            "could not create a virtual environment (on Debian and Ubuntu, install python3-venv)",
        )
        # Links make edits count at once, and unlike an editable install's import hook they cost nothing at start-up.
        package = self.site_packages() / "tokend"
        package.mkdir()
        for name in PACKAGES:
            (package / name).symlink_to(ROOT / name)
        mark(self.intact, str(ROOT))

    def install(self, need: str) -> None:
        needs, pins = requirements(), LOCK_FILE.read_text(encoding="utf-8")
        stamp, content = self.folder / f"installed.{need}", digest([json.dumps([needs, pins]).encode()])
        if holds(stamp, content):
            return
        say("installing Python packages" + ("" if need == "base" else ", with large ones that may take minutes"))
        remove_outdated(self.folder.glob("installed.*"), content)
        self.intact.unlink()
        pip = [str(self.python), "-I", "-m", "pip", "install", "--quiet", "--no-input", "--disable-pip-version-check"]
        try:
            self.run([*pip, "--constraint", str(LOCK_FILE), *needs[need]], "could not install the Python packages")
        except SetUpFailed:
            mark(self.intact, str(ROOT))  # pip ended by itself, most likely for want of a network
            raise
        # setuptools would run this hook in every process.
        (self.site_packages() / "distutils-precedence.pth").unlink(missing_ok=True)
        mark(self.intact, str(ROOT))
        mark(stamp, content)

    def compile(self) -> None:
        sources = [ROOT / "setup.py", *sorted(path for path in (KERNELS / "native").rglob("[!.]*") if path.is_file())]
        content = digest([bytes(self.python.resolve()), *(path.read_bytes() for path in sources)])
        stamp = self.folder.parent / "compiled"
        if holds(stamp, content) and any(KERNELS.glob("_native.*")):
            return
        say("compiling the CPU kernels")
        stamp.unlink(missing_ok=True)
        with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
            build = ["build_ext", "--build-lib", scratch, "--build-temp", scratch]
            self.run([self.python, "-I", "setup.py", "--quiet", *build], "could not compile the CPU kernels")
            [library] = Path(scratch, "tokend/kernels/cpu").iterdir()
            library.replace(KERNELS / library.name)  # a new file, since running daemons have the old one mapped
        mark(stamp, content)

    def site_packages(self) -> Path:
        [folder] = self.folder.glob("lib/python*/site-packages")
        return folder

    def run(self, command: Sequence[str | Path], failure: str) -> None:
        """The child shares the lock, so even if it outlives this process nobody works beside it."""
        done = subprocess.run(
            command,
            cwd=ROOT,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            pass_fds=[self.lock.fileno()],
        )
        if done.returncode < 0:
            raise InterruptedError(f"a step was killed by signal {-done.returncode}")
        if done.returncode:
            sys.stderr.write(done.stdout)
            last_line = done.stdout.strip().rpartition("\n")[2]
            raise SetUpFailed(f"{failure}: {last_line}")


def set_up(need: str, signature: str) -> Path:
    ENVIRONMENTS.mkdir(exist_ok=True)
    if need == "gpu":
        check_gpu()
    folder = ENVIRONMENTS / ("gpu" if need == "gpu" else "cpu")
    with open(ENVIRONMENTS / "lock", "wb") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say("waiting for another tokend to finish setting up")
            fcntl.flock(lock, fcntl.LOCK_EX)
        Environment(folder, lock).update(need, signature)
    return folder


def set_up_or_fall_back(need: str, fallback: str, occasion: str, signature: str) -> Path:
    """The daemon says why it has no GPU. environment.sh passes it the same cause for as long as `occasion` lasts."""
    try:
        return set_up(need, signature)
    except SetUpFailed as error:
        if not fallback:
            raise
        os.environ["TOKEND_NO_GPU"] = cause = f"{error}; once that is mended, --device cuda tries again"
    mark(ENVIRONMENTS / "no-gpu", f"{occasion}\n{cause}")
    return set_up(fallback, signature)


def main(need: str, fallback: str, occasion: str, signature: str, serving: str, program: str, *arguments: str) -> int:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        folder = set_up_or_fall_back(need, fallback, occasion, signature)
    except SetUpFailed as error:
        code, message = "unsupported", str(error)
    except OSError as error:
        code, message = "io_error", f"could not set up {ENVIRONMENTS}: {error}"
    else:
        path = f"{folder}/bin/{program}"
        os.execv(path, [path, *arguments])
    say(message)
    if serving:
        print(json.dumps({"event": "error", "id": None, "code": code, "message": message}, separators=(",", ":")))
    return 2


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
