"""Real editors, set up with the very lines that the manual gives, complete and rewrite through the language server."""

import re
import shutil
from pathlib import Path

import pytest
from programs import require
from terminal import Shell

from tokend.daemon.lsp.command import DEFAULT_MODEL

MANUAL = (Path(__file__).parents[2] / "docs/editors.md").read_text()
EXAMPLES = "def subtract(a, b):\n    return a - b\n\n\ndef multiply(a, b):\n    return a * b\n\n\n"
FINISHED = EXAMPLES + "def plus(a, b):\n    return a + b\n"


def snippet(language):
    [text] = re.findall(rf"^```{language}\n(.*?)^```", MANUAL, re.MULTILINE | re.DOTALL)
    return text


@pytest.fixture
def shell(tmp_path, hub_model):
    (tmp_path / "example.py").write_text(EXAMPLES + "def add(a, b):\n")
    model = hub_model(DEFAULT_MODEL)
    with Shell(tmp_path, TOKEND_MODEL=str(model), XDG_CONFIG_HOME=str(tmp_path / "config")) as shell:
        shell.output("tokend", "connect", "--threads", 1)
        yield shell


def test_emacs(shell):
    (shell.folder / "init.el").write_text(snippet("elisp"))
    shell.output(require("emacs"), "--batch", "--load", Path(__file__).with_name("eglot_driver.el"))
    assert (shell.folder / "example.py").read_text() == FINISHED


@pytest.mark.skipif(not shutil.which("hx"), reason="Helix is not installed, and Debian 12 does not have it")
def test_helix(shell):
    rewrites = '[language-server.tokend.config.rewrites]\nRename = "rename the function to plus"\n'
    (shell.folder / "config/helix").mkdir(parents=True)
    (shell.folder / "config/helix/languages.toml").write_text(snippet("toml") + rewrites)
    log = shell.folder / "helix.log"
    with shell.terminal("hx", "-v", "--log", log, "example.py") as helix:
        helix.until(lambda: log.exists() and "didOpen" in log.read_text())  # until then it asks the server nothing
        helix.type("georet")
        helix.expect("return a + b text")
        helix.type("\t\r")
        helix.until(lambda: "text" not in helix.text)
        helix.type("\x1b")
        helix.expect("NOR")
        helix.type("kxx a")
        helix.expect("Rename (tokend)")
        helix.type("\r")
        helix.expect("def plus")
        helix.type(":wq\r")
        assert helix.wait() == 0
    assert (shell.folder / "example.py").read_text() == FINISHED
