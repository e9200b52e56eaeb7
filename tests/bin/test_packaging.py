import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from wire import TOKEND, lines

ROOT = Path(__file__).parents[2]


def test_every_dependency_is_locked():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    extras = settings["project"]["optional-dependencies"]
    wanted = settings["build-system"]["requires"] + settings["project"]["dependencies"] + extras["gpu"] + extras["test"]
    pins = (ROOT / "requirements.lock").read_text().splitlines()[1:]
    assert all(re.fullmatch(r"[a-z0-9.-]+==[\w.]+", pin) for pin in pins)
    names = {re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-") for requirement in wanted}
    assert names - {pin.partition("==")[0] for pin in pins} == {"tokend"}, "run bin/lock"


def test_a_wheel_built_from_the_sdist_serves_outside_the_checkout(tmp_path, tiny_model):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "*.so", "*.egg-info", "build", "__pycache__"))
    (source / "editors/vscode/node_modules").mkdir(exist_ok=True)
    (source / "editors/vscode/node_modules/left.js").touch()
    build = "from setuptools import build_meta; build_meta.build_sdist('..')"
    subprocess.run([sys.executable, "-I", "-c", build], cwd=source, check=True, capture_output=True)
    [sdist] = tmp_path.glob("*.tar.gz")
    pip = [sys.executable, "-I", "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-compile"]
    quick = {**os.environ, "CC": """sh -c 'exec cc "$@" -O1 -DUNROLL=' sh"""}  # the last -O wins
    subprocess.run([*pip, "--no-cache-dir", "--target", site, sdist], env=quick, check=True)

    def modules(folder):
        packages = [folder / name for name in ("daemon", "models", "kernels")]
        kinds = ("*.py", "py.typed")
        return {path.relative_to(folder) for package in packages for kind in kinds for path in package.rglob(kind)}

    assert modules(site / "tokend") == modules(ROOT)
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"bin", "tokend"}

    def contents(path):
        return {file.relative_to(path): file.read_bytes() for file in [path, *path.rglob("*")] if file.is_file()}

    installed = {**os.environ, "PYTHONPATH": str(site)}
    for name, part in [("neovim", "editors/neovim"), ("protocol", "protocol.md"), ("vscode", "editors/vscode")]:
        assert subprocess.check_output([*TOKEND, "path", name], text=True) == f"{ROOT.resolve() / part}\n"
        found = subprocess.check_output([site / "bin/tokend", "path", name], env=installed, text=True)
        assert found == f"{site / 'tokend' / part}\n"
        if name == "vscode":
            assert set(map(str, contents(site / "tokend" / part))) >= {"extension.js", "package.json"}
        else:
            assert contents(site / "tokend" / part) == contents(ROOT / part)
    assert not list(site.rglob("node_modules"))

    run = subprocess.run(
        [site / "bin/tokend", "serve", "--model", tiny_model("llama"), "--device", "cpu", "--threads", "1"],
        input=lines({"op": "generate", "text": "Hello", "max_tokens": 3, "ignore_eos": True}),
        cwd=tmp_path,
        env={**installed, "PYTHONVERBOSE": "1"},
        capture_output=True,
    )
    assert run.returncode == 0 and len(json.loads(run.stdout.splitlines()[-1])["tokens"]) == 3
    assert os.fsencode(site / "tokend/kernels/cpu/library.py") in run.stderr and b"import 'torch'" not in run.stderr
