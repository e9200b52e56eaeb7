"""The plugin in a real headless Neovim, which gets keys as a user types them, against the real daemon."""

import json
import subprocess
import time
from pathlib import Path

import pytest
from programs import require
from wire import PATIENCE, pipe, serve_command

PLUGIN = Path(__file__).parents[2] / "editors/neovim"
GHOST_MARKS = "vim.api.nvim_buf_get_extmarks(0, vim.api.nvim_get_namespaces()['tokend-ghost'], 0, -1, {details=true})"


def lua_value(value):
    return f"vim.json.decode([==[{json.dumps(value)}]==])"


class Neovim:
    def __init__(self, folder):
        self.folder = folder
        driver = Path(__file__).with_name("driver.lua")
        self.process = subprocess.Popen(
            [require("nvim"), "--headless", "--clean", "-n", "-S", driver],
            cwd=folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.do(f"vim.opt.runtimepath:prepend({lua_value(str(PLUGIN))}); vim.o.autoindent = false")

    def set_up(self, model, lines, *flags, **options):
        """Whatever crosses the daemon's pipes is also written to files."""
        cmd = ["sh", "-c", 'tee commands | "$@" | tee events', "sh", *serve_command(model, *flags)]
        self.do(f"require('tokend').setup({lua_value({'cmd': cmd, **options})})")
        self.do(f"vim.api.nvim_buf_set_lines(0, 0, -1, true, {lua_value(lines)})")

    def do(self, code):
        print(json.dumps(code), file=self.process.stdin, flush=True)
        result = json.loads(self.process.stdout.readline())
        assert result["ok"], result
        return result.get("value")

    def get(self, expression):
        return self.do(f"return {expression}")

    def type(self, keys):
        self.do(f"vim.api.nvim_input({lua_value(keys)})")

    def lines(self):
        return self.get("vim.api.nvim_buf_get_lines(0, 0, -1, true)")

    def suggestion(self):
        return self.get("require('tokend').suggestion()")

    def notices(self):
        return self.get("notices") or []

    def logged(self, name, **fields):
        path = self.folder / name
        records = map(json.loads, path.read_bytes().split(b"\n")[:-1] if path.exists() else [])
        return [record for record in records if fields.items() <= record.items()]

    def request(self, end):
        """The last infill whose prefix ends so, once the daemon has answered it, and that answer."""

        def answered():
            asked = [sent for sent in self.logged("commands", op="generate") if sent["infill"]["prefix"].endswith(end)]
            done = asked and self.logged("events", event="done", id=asked[-1]["id"])
            return done and (asked[-1], done[0])

        return eventually(answered)


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value


@pytest.fixture
def nvim(tmp_path):
    editor = Neovim(tmp_path)
    try:
        yield editor
        assert editor.get("vim.v.errmsg") == ""
    finally:
        editor.process.terminate()
        editor.process.communicate(timeout=PATIENCE)


def test_ghost_text_follows_typing_and_tab_accepts_it(nvim, smol):
    code = ["# é", *["def add(a, b):", "    return a + b", ""] * 3, "def add(a, b):"]
    nvim.set_up(smol, code, max_lines=1)
    nvim.type("Go    ret")
    nvim.request("    ret")
    eventually(lambda: nvim.suggestion() == "urn a + b")
    [[_, row, column, mark]] = nvim.get(GHOST_MARKS)
    assert (row, column, mark["virt_text"][0]) == (len(code), 7, ["urn a + b", "TokendGhost"])
    assert nvim.lines() == [*code, "    ret"]

    asked = len(nvim.logged("commands", op="generate"))
    nvim.type("urn")
    eventually(lambda: nvim.suggestion() == " a + b")
    assert len(nvim.logged("commands", op="generate")) == asked
    nvim.type("<Tab>!")
    eventually(lambda: nvim.lines() == [*code, "    return a + b!"])


def test_a_block_is_shown_and_accepted_whole_and_ends_with_its_indentation(nvim, smol):
    code = [*["def f():", "    print(1)", "    print(2)", "    print(3)", "f()"] * 3, "def f():"]
    nvim.set_up(smol, code)
    nvim.type("Go    pri")
    nvim.request("    pri")
    eventually(lambda: nvim.suggestion() == "nt(1)\n    print(2)\n    print(3)")
    assert len(nvim.get(GHOST_MARKS)[0][3]["virt_lines"]) == 2
    nvim.type("<Tab>!")
    eventually(lambda: nvim.lines() == [*code, "    print(1)", "    print(2)", "    print(3)!"])


@pytest.mark.parametrize("key", ["<Esc>", "<C-c>"])
def test_an_infill_carries_both_sides_and_leaving_clears_it(nvim, tiny_model, key):
    model = tiny_model("llama")
    nvim.set_up(model, ["above", "  f(é)", "below"])
    nvim.type("jf)ix")
    command, done = nvim.request("x")
    assert command["infill"] == {"prefix": "above\n  f(éx", "suffix": ")\nbelow\n"}
    assert {"priority": "interactive", "supersede": True, "max_lines": 1, "min_indent": 2}.items() <= command.items()
    assert done["text"] == pipe(model, [command])[1][0]["text"]
    eventually(lambda: nvim.suggestion() == done["text"].replace("\r", ""))
    nvim.type(key)
    eventually(lambda: not nvim.get(GHOST_MARKS))
    nvim.do("vim.cmd('bwipeout!')")
    eventually(lambda: nvim.logged("commands", op="drop", session=command["session"]))


def test_the_window_moves_in_strides_and_shrinks_to_fit(nvim, tiny_model):
    nvim.set_up(tiny_model("llama"), [f"line {number}" for number in range(200)], "--ctx", 512, max_tokens=2)
    nvim.type("150GAx")
    first, _ = nvim.request("x")
    nvim.type("<Esc>jAy")
    second, _ = nvim.request("y")
    assert second["infill"]["prefix"].startswith(first["infill"]["prefix"])
    assert nvim.logged("events", code="context_overflow") and nvim.notices() == []


def test_a_daemon_that_cannot_start_is_reported_once_and_tab_still_types(nvim, tmp_path):
    nvim.set_up(tmp_path, [""], cmd=serve_command(tmp_path / "gone.gguf"))
    nvim.type("ia")
    assert "gone.gguf" in eventually(nvim.notices)[0]
    nvim.type("b<Tab>c")
    eventually(lambda: nvim.lines() == ["ab\tc"])
    assert len(nvim.notices()) == 1


class TestRewrite:
    CODE = ("def add(a, b):", "    return a + b")
    KEYS = "jVj:TokendRewrite rename the function to plus<CR>"

    def test_it_replaces_the_selection_even_if_that_has_moved(self, nvim, smol):
        nvim.set_up(smol, ["# first", *self.CODE, "# last"])
        nvim.type(self.KEYS + "ggyyP")
        eventually(lambda: nvim.lines() == ["# first", "# first", "def plus(a, b):", "    return a + b", "# last"])
        [command], [done] = nvim.logged("commands"), eventually(lambda: nvim.logged("events", event="done"))
        assert command["prediction"] == "\n".join(self.CODE) and done["accepted"] > 0

    def test_lines_edited_meanwhile_are_left_alone(self, nvim, smol):
        nvim.set_up(smol, ["# first", *self.CODE])
        nvim.type(self.KEYS + "G$rc")
        assert "register" in eventually(nvim.notices)[0]
        assert nvim.lines()[1:] == ["def add(a, b):", "    return a + c"] and "plus" in nvim.get("vim.fn.getreg()")

    def test_one_that_is_cut_short_or_cancelled_changes_nothing(self, nvim, tiny_model):
        nvim.set_up(tiny_model("llama"), ["# first", *self.CODE], "--ctx", 200)
        nvim.type(self.KEYS + ":TokendCancel<CR>")
        eventually(lambda: nvim.logged("events", finish="cancelled"))
        nvim.type("gg" + self.KEYS)
        assert "cut short" in eventually(nvim.notices)[0]
        assert nvim.lines() == ["# first", *self.CODE]
