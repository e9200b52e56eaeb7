"""The real launcher and build, around a miniature project that reports how it was started."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

DRIVER = "kernels/gpu/driver.py"
PYPROJECT = """
[build-system]
requires = ["setuptools>=77"]
[project]
name = "tokend"
version = "0"
dependencies = []
[project.optional-dependencies]
gpu = []
test = []
bench = []
"""
MAIN = """
import json, os, sys
from tokend.kernels.cpu.library import library
report = dict(answer=library().answer(), arguments=sys.argv[1:], stdin=sys.stdin.read(), pid=os.getpid(), path=sys.path)
print(json.dumps(report | dict(prefix=sys.prefix, no_gpu=os.environ.get("TOKEND_NO_GPU"))))
"""

pytestmark = pytest.mark.xdist_group("launcher")  # one worker, so that the environment is made once


class Checkout:
    def __init__(self, root):
        self.root = root
        shutil.copytree(ROOT / "bin", root / "bin")
        for name in ("setup.py", "requirements.lock", "kernels/errors.py", "kernels/cpu/library.py", DRIVER):
            self.write(name, (ROOT / name).read_text())
        for package in ("daemon", "models", "kernels", "kernels/cpu"):
            self.write(f"{package}/__init__.py", "")
        # A folder that every machine has stands in for the driver's device file.
        self.write("bin/tokend", (ROOT / "bin/tokend").read_text().replace("/dev/nvidiactl", "/dev"))
        self.restore()

    def restore(self):
        self.write("pyproject.toml", PYPROJECT)
        self.write("daemon/__main__.py", MAIN)
        self.write("kernels/cpu/native/answer.c", '#include "deep/answer.h"\nint answer(void) { return ANSWER; }\n')
        self.write("kernels/cpu/native/deep/answer.h", "#define ANSWER 42\n")

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text)

    def start(self, *arguments, launcher=None, cwd=None, **variables):
        inherited = {
            name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "TRITON_INTERPRET")
        }
        return subprocess.Popen(
            [launcher or self.root / "bin/tokend", *arguments],
            cwd=cwd or self.root,
            env={**inherited, "TOKEND_PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": "", **variables},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def run(self, *arguments, **options):
        return finish(self.start(*arguments, **options))


def finish(process, stdin=""):
    """The exit status, the one JSON line of stdout, and stderr."""
    stdout, stderr = process.communicate(stdin, timeout=600)
    return process.returncode, json.loads(stdout) if stdout else None, stderr


@pytest.fixture(scope="module")
def first_use(tmp_path_factory):
    """A set-up that is killed half-way, and then two at once."""
    checkout = Checkout(tmp_path_factory.mktemp("launcher") / "a checkout")
    killed = checkout.start("serve")
    while not any(checkout.root.glob(".venv-tokend/cpu/bin/python")):
        assert killed.poll() is None, killed.stderr.read()
        time.sleep(0.01)
    os.killpg(killed.pid, signal.SIGKILL)
    killed.communicate()
    both = [checkout.start("serve"), checkout.start("serve")]
    return checkout, [finish(process, f"input {index}") for index, process in enumerate(both)]


@pytest.fixture
def checkout(first_use):
    checkout, _ = first_use
    checkout.restore()
    assert checkout.run("serve")[0] == 0
    return checkout


def test_two_first_uses_share_one_set_up_and_keep_their_input(first_use):
    _, runs = first_use
    assert [(status, report["stdin"]) for status, report, _ in runs] == [(0, "input 0"), (0, "input 1")]
    assert sum("compiling" in stderr for _, _, stderr in runs) == 1


@pytest.mark.parametrize("shell", ["sh", "bash"])
def test_a_later_use_only_execs(checkout, shell):
    process = checkout.start("bin/tokend", "ask", "two words", "", "*", launcher=shell, TOKEND_PYTHON="/not/needed")
    status, report, stderr = finish(process)
    assert (status, stderr, report["pid"]) == (0, "", process.pid)
    assert report["arguments"] == ["ask", "two words", "", "*"]
    assert not {"", ".", str(checkout.root)} & set(report["path"])


def test_it_works_through_a_chain_of_links_from_elsewhere(checkout, tmp_path):
    (tmp_path / "near by").mkdir()
    (tmp_path / "first").symlink_to(checkout.root / "bin/tokend")
    (tmp_path / "near by/second").symlink_to("../first")
    status, report, stderr = checkout.run("serve", launcher="near by/second", cwd=tmp_path)
    assert (status, report["answer"], stderr) == (0, 42, "")


def test_a_python_edit_counts_at_once(checkout):
    checkout.write("daemon/__main__.py", "print('[\"edited\"]')")
    assert checkout.run("serve") == (0, ["edited"], "")


def test_a_c_edit_is_compiled_even_with_an_old_date(checkout):
    checkout.write("kernels/cpu/native/deep/answer.h", "#define ANSWER 43\n")
    os.utime(checkout.root / "kernels/cpu/native/deep/answer.h", (0, 0))
    _, report, stderr = checkout.run("serve")
    assert report["answer"] == 43 and "installing" not in stderr


def test_with_no_compiler_serve_gives_one_error_that_says_what_to_install(checkout):
    next(checkout.root.glob("kernels/cpu/_native.*")).unlink()
    status, event, _ = checkout.run("serve", CC="/no/such/compiler")
    assert (status, event["event"], event["id"]) == (2, "error", None)
    assert "build-essential" in event["message"] and "xcode-select" in event["message"]
    status, event, stderr = checkout.run("ask", CC="/no/such/compiler")
    assert (status, event) == (2, None) and "build-essential" in stderr


def test_with_no_python_it_says_so(checkout):
    (checkout.root / ".venv-tokend/cpu/ready.base").unlink()
    status, event, _ = checkout.run("serve", TOKEND_PYTHON="/no/such/python")
    assert status == 2 and "3.11" in event["message"]


def test_extras_are_installed_only_for_the_devices_that_need_them(checkout):
    """The extra names a torch that cannot be had, so trying to install it is an error."""
    checkout.write("pyproject.toml", PYPROJECT.replace("gpu = []", 'gpu = ["torch==0"]'))
    assert checkout.run("serve", "--device", "cpu,cpu", PIP_NO_INDEX="1")[0] == 0
    assert checkout.run("serve", "--device", "auto", PIP_NO_INDEX="1")[0] == 0
    for arguments, interpret in [(["--device=reference"], ""), (["--device", "cuda:0,cpu"], "1")]:
        status, event, stderr = checkout.run("serve", *arguments, PIP_NO_INDEX="1", TRITON_INTERPRET=interpret)
        assert status == 2 and "could not install" in event["message"] and "torch==0" in stderr
    status, event, stderr = checkout.run("serve", "--device", "cuda")
    assert status == 2 and "NVIDIA" in event["message"] and "installing" not in stderr
    status, _, stderr = checkout.run("serve", PIP_NO_INDEX="1")
    assert (status, stderr) == (0, "")


@pytest.mark.parametrize(
    ("gpu", "cause"),
    [
        ("7 5 13000", "the Fake 75 has compute capability 7.5, and the kernels need 8.0"),
        ("8 6 12080", "runs CUDA 12.8, and torch needs 13.0"),
        ("none", "nvidia-smi"),
    ],
)
def test_nothing_is_installed_for_a_gpu_that_cannot_be_used(checkout, fake_gpu, gpu, cause):
    (checkout.root / ".venv-tokend/no-gpu").unlink(missing_ok=True)
    status, report, stderr = checkout.run("serve", **fake_gpu(gpu))
    assert (status, stderr) == (0, "") and cause in report["no_gpu"] and report["prefix"].endswith("/cpu")
    _, later, _ = checkout.run("ask", **fake_gpu(gpu), TOKEND_PYTHON="/not/needed")
    assert later["no_gpu"] == report["no_gpu"]
    status, event, stderr = checkout.run("serve", "--device", "cuda", **fake_gpu(gpu))
    assert status == 2 and cause in event["message"] and "installing" not in stderr


def test_a_failed_install_for_the_gpu_is_tried_again_only_when_asked(checkout, fake_gpu):
    gpu = fake_gpu("8 9 13010")
    (checkout.root / ".venv-tokend/no-gpu").unlink(missing_ok=True)
    status, report, _ = checkout.run("serve", **gpu, PIP_NO_INDEX="1", PIP_FIND_LINKS="", PIP_CONFIG_FILE=os.devnull)
    assert status == 0 and "could not install" in report["no_gpu"] and report["prefix"].endswith("/cpu")
    assert checkout.run("serve", **gpu)[1]["no_gpu"] == report["no_gpu"]
    for arguments in (["--device", "cuda"], []):
        _, report, _ = checkout.run("serve", *arguments, **gpu)
        assert report["no_gpu"] is None and report["prefix"].endswith("/gpu")


def test_a_gpu_gets_the_triton_that_the_tests_compile_with(checkout, fake_gpu):
    checkout.write("pyproject.toml", PYPROJECT.replace("gpu = []", 'gpu = ["triton==3.6.0"]'))
    status, _, stderr = checkout.run("serve", "--device", "cuda", **fake_gpu("9 0 13000"), PIP_NO_INDEX="1")
    assert status == 2 and "Cannot install triton==3.6.0" in stderr and "conflict" in stderr
