"""The plugin in a real headless Neovim, which gets keys as a user types them, against the real server and daemon."""

import json
import random
import re
import time
from pathlib import Path

import pytest
from lsprotocol import converters, types
from programs import require
from pygls.workspace import TextDocument
from terminal import Shell
from wire import PATIENCE, serve_command

from tokend.daemon.lsp.command import DEFAULT_MODEL

PLUGIN = Path(__file__).parents[2] / "editors/neovim"
ADDS = ["# é", *["def add(a, b):", "    return a + b", ""] * 3, "def add(a, b):"]
PRINTS = [*["def f():", "    print(1)", "    print(2)", "    print(3)", "f()"] * 3, "def f():"]
# Holds the daemon back until the file `go` exists, and writes whatever crosses its pipes to files.
WRAPPER = 'until [ -e go ]; do sleep 0.05; done; tee commands | "$@" | tee events'


def lua_value(value):
    return f"vim.json.decode([==[{json.dumps(value)}]==])"


class Neovim:
    def __init__(self, shell):
        self.shell, self.folder = shell, shell.folder
        driver = Path(__file__).with_name("driver.lua")
        self.process = shell.start(require("nvim"), "--headless", "--clean", "-n", "-S", driver, stderr=None, text=True)
        self.do(f"vim.opt.runtimepath:prepend({lua_value(str(PLUGIN))}); vim.o.autoindent = false")

    def set_up(self, model, lines, *flags, held=False, **options):
        cmd = ["sh", "-c", WRAPPER, "sh", *serve_command(model, *flags)]
        self.do(f"require('tokend').setup({lua_value({'cmd': cmd, **options})})")
        self.set_lines(lines)
        if not held:
            self.let_go()

    def let_go(self):
        (self.folder / "go").touch()

    def do(self, code):
        print(json.dumps(code), file=self.process.stdin, flush=True)
        result = json.loads(self.process.stdout.readline())
        assert result["ok"], result
        return result.get("value")

    def get(self, expression):
        return self.do(f"return {expression}")

    def command(self, line):
        self.do(f"vim.cmd({lua_value(line)})")

    def type(self, keys):
        self.do(f"vim.api.nvim_input({lua_value(keys)})")

    def lines(self):
        return self.get("vim.api.nvim_buf_get_lines(0, 0, -1, true)")

    def set_lines(self, lines):
        self.do(f"vim.api.nvim_buf_set_lines(0, 0, -1, true, {lua_value(lines)})")

    def start_over(self, lines):
        self.type("<Esc>")
        eventually(lambda: self.get("vim.fn.mode()") == "n")
        self.set_lines(lines)

    def marks(self, kind):
        namespace = f"vim.api.nvim_get_namespaces()['tokend-{kind}']"
        return self.get(f"vim.api.nvim_buf_get_extmarks(0, {namespace}, 0, -1, {{details=true}})") or []

    def suggestion(self):
        return self.get("require('tokend').suggestion()")

    def status(self):
        return self.get("require('tokend').status()")

    def wait_for_suggestion(self, text):
        eventually(lambda: self.suggestion() == text and not self.status())

    def notices(self):
        return self.get("notices") or []

    def health(self):
        self.command("checkhealth tokend")
        report = eventually(lambda: (text := "\n".join(self.lines())) and re.search("OK|ERROR", text) and text)
        self.command("bwipeout!")
        return report

    def logged(self, name, **fields):
        path = self.folder / name
        records = map(json.loads, path.read_bytes().split(b"\n")[:-1] if path.exists() else [])
        return [record for record in records if fields.items() <= record.items()]

    def request(self, end):
        """The last infill that was asked for after this text, once the daemon has answered it, and that answer."""

        def answered():
            asked = [sent for sent in self.logged("commands", op="generate") if text_before(sent).endswith(end)]
            done = asked and self.logged("events", event="done", id=asked[-1]["id"])
            return done and (asked[-1], done[0])

        return eventually(answered)


def text_before(command):
    return command["infill"].get("prefix", "") + command["infill"].get("typed", "")


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value


@pytest.fixture
def nvim(tmp_path):
    with Shell(tmp_path) as shell:
        editor = Neovim(shell)
        try:
            yield editor
            assert editor.get("vim.v.errmsg") == ""
        finally:
            editor.let_go()
            editor.process.terminate()
            editor.process.communicate(timeout=PATIENCE)


def test_ghost_text_follows_typing_and_is_accepted_whole_or_in_parts(nvim, smol):
    nvim.set_up(smol, ADDS, held=True)
    nvim.type("Go    ret")
    eventually(lambda: "Loading" in nvim.status() and "Loading" in str(nvim.marks("waiting")))
    nvim.let_go()
    nvim.wait_for_suggestion("urn a + b")
    [[_, row, column, mark]] = nvim.marks("ghost")
    assert (row, column, mark["virt_text"][0]) == (len(ADDS), 7, ["urn a + b", "TokendGhost"])
    assert nvim.lines() == [*ADDS, "    ret"] and not nvim.marks("waiting")
    assert not nvim.get("(vim.lsp.get_clients or vim.lsp.get_active_clients)()")

    asked = len(nvim.logged("commands", op="generate"))
    nvim.type("ur")
    nvim.wait_for_suggestion("n a + b")
    for rest in (" a + b", " + b", " b"):
        nvim.type("<M-Right>")
        nvim.wait_for_suggestion(rest)
    assert len(nvim.logged("commands", op="generate")) == asked
    nvim.type("<Tab>!")
    eventually(lambda: nvim.lines() == [*ADDS, "    return a + b!"])

    nvim.start_over(PRINTS)
    nvim.type("Go    pri")
    nvim.wait_for_suggestion("nt(1)")
    nvim.type("<Cmd>lua require('tokend').suggest()<CR>")
    nvim.wait_for_suggestion("nt(1)\n    print(2)\n    print(3)")
    assert len(nvim.marks("ghost")[0][3]["virt_lines"]) == 2
    nvim.type("<M-Down><M-Down>")
    nvim.wait_for_suggestion("\n    print(3)")
    assert nvim.lines() == [*PRINTS, "    print(1)", "    print(2)"]
    nvim.type("<Tab>!")
    eventually(lambda: nvim.lines() == [*PRINTS, "    print(1)", "    print(2)", "    print(3)!"])


def test_tab_does_what_the_user_mapped_unless_a_suggestion_shows(nvim, smol):
    nvim.command("inoremap <Tab> 1")
    nvim.set_up(smol, ADDS)
    mappings = [
        "",
        "inoremap <expr> <Tab> 1 + 1",
        "lua vim.keymap.set('i', '<Tab>', function() vim.api.nvim_feedkeys('3', 'in', false) end)",
        "inoremap <buffer> <Tab> <lt><BS>4",
        "inoremap <buffer> <Plug>(five) 5|imap <buffer> <Tab> <Plug>(five)",
        """inoremap <buffer> <expr> <Tab> 'x' .. "\\<BS>6" """,
        "lua vim.keymap.set('i', '<Tab>', function() return 'x<BS>7' end, {buffer = true, expr = true})",
    ]
    for number, mapping in enumerate(mappings, 1):
        nvim.command(mapping)
        for keys, line in [("<Tab><Tab>", f"    return a + b{number}"), ("_<Tab>", f"    ret_{number}")]:
            nvim.start_over(ADDS)
            nvim.type("Go    ret")
            nvim.wait_for_suggestion("urn a + b")
            nvim.type(keys + "<Esc>")
            eventually(lambda line=line: nvim.lines()[-1] == line)


def test_the_options_reach_the_daemon_and_leaving_clears_the_suggestion(nvim, tiny_model):
    lines = [f"line {number}" for number in range(50)] + ["  f(é😀)", "below", "far below"]
    nvim.set_up("", lines)
    files = "function(buffer) return { { name = 'other' .. buffer, text = 'x = 1' } } end"
    options = {"max_tokens": 5, "max_lines": 3, "lines_before": 4, "lines_after": 1, "accept_key": False}
    cmd = ["sh", "-c", WRAPPER, "sh", *serve_command(tiny_model("llama"))]
    nvim.do(f"local o = {lua_value({'cmd': cmd, **options})}; o.files = {files}; require('tokend').setup(o)")
    for key, typed in [("<Esc>", "x"), ("<C-c>", "y")]:
        nvim.type("51G$i" + typed)
        command, _ = nvim.request(typed)
        assert re.fullmatch(r"(line 4\d\n){1,4}  f\(é😀xy?", text_before(command))
        assert command["infill"]["suffix"].endswith("\nbelow\n")
        assert command["infill"]["files"] == [{"name": "other1", "text": "x = 1"}]
        assert (command["max_tokens"], command["max_lines"]) == (5, 1)
        eventually(lambda: nvim.marks("ghost"))
        assert not nvim.get("vim.api.nvim_buf_get_keymap(0, 'i')")
        nvim.type(key)
        eventually(lambda: not nvim.marks("ghost") and not nvim.suggestion())
    nvim.type("o")
    assert nvim.request("xy)\n")[0]["max_lines"] == 3
    nvim.command("bwipeout!")
    eventually(lambda: nvim.logged("commands", op="drop", session=command["session"]))


def test_recent_buffers_are_shown_to_the_model_unless_they_are_turned_off(nvim, tiny_model):
    for name in ("seen.py", "private.py"):
        (nvim.folder / name).write_text(f"in {name}\n")
    nvim.set_up(tiny_model("llama"), [""], max_tokens=2)
    nvim.command("autocmd BufRead private.py let b:tokend_off = v:true")
    nvim.type(":edit! seen.py<CR>Aa")
    nvim.request("in seen.pya")
    nvim.type("<Esc>:edit private.py<CR>Ab<Cmd>lua require('tokend').suggest()<CR>")
    nvim.request("in private.pyb")
    nvim.type("<Esc>:edit new.py<CR>ic")
    infill = nvim.request("c")[0]["infill"]
    assert (infill["name"], infill["files"]) == ("new.py", [{"name": "seen.py", "text": "in seen.pya\n"}])


def test_the_servers_copy_follows_every_kind_of_edit(nvim):
    """pygls's own document, given what the plugin sent, is the oracle."""
    (nvim.folder / "odd.txt").write_bytes(b"one\n\xff\xed\xa0\x80 \xc3\xa9\x80\nlone\rreturn\n" + b"line\n" * 5)
    nvim.command("edit ++enc=utf-8 ++bad=keep odd.txt | set noreadonly")
    nvim.do("require('tokend').setup({ cmd = { 'sh', '-c', 'exec cat >/dev/null', 'lsp' } })")
    nvim.command("autocmd! tokend")
    nvim.do("require('tokend.server').notify = function(...) table.insert(sent, { ... }) end")
    sync = "(function() sent = {}; require('tokend.documents').sync(vim.fn.bufnr()); return sent end)()"
    [[_, opened]] = nvim.get(sync)
    document = TextDocument("file:///odd.txt", opened["textDocument"]["text"])
    assert document.source.startswith("one\n???? é?\nlone return\n")
    nvim.set_lines(list("abcdefgh"))
    edits = ["dd", "ggdG", "J", "u", "\x12", "Oé😀", "oa\rb", "yyP", "Gyjp", "x", "Gdd", "ggdd", ">G", "dj", "cwx\ry"]
    edits += [":%s/a/\\r/ge\r", ":sort\r", ":g/b/d\r", ":m0\r", ":%s/\\n//e\r", ":%!rev\r"]
    draw, converter = random.Random(1), converters.get_converter()
    for _ in range(300):
        for keys in draw.choices(edits, k=draw.randint(1, 3)):
            nvim.do(f"vim.fn.cursor({draw.randint(1, 9)}, 1); vim.o.undolevels = vim.o.undolevels")
            nvim.command(f"silent! normal! {keys}")
        for method, params in nvim.get(sync) or []:
            assert method == "textDocument/didChange"
            document.apply_change(converter.structure(params, types.DidChangeTextDocumentParams).content_changes[0])
        assert document.source == "\n".join(nvim.lines()) + "\n"
    nvim.do("vim.v.errmsg = ''")


@pytest.mark.parametrize(
    ("cmd", "cause"),
    [
        (["tokend", "serve", "--model", "./gone.gguf"], "gone.gguf"),
        (["tokend", "lsp", "--no-such-flag"], "--no-such-flag"),
        (["./gone", "serve"], "cannot run ./gone"),
    ],
)
def test_a_failure_to_start_is_reported_once_and_tab_still_types(nvim, cmd, cause):
    nvim.set_up("", [""], cmd=cmd)
    nvim.type("ia")
    assert cause in eventually(nvim.notices)[0]
    nvim.type("b<Tab>c<Esc>")
    eventually(lambda: nvim.lines() == ["ab\tc"])
    assert re.search(f"ERROR.*{cause}", nvim.health()) and len(nvim.notices()) == 1
    nvim.type(":TokendRestart<CR>Ad")
    eventually(lambda: len(nvim.notices()) == 2)
    nvim.type("<Esc>:TokendRewrite shorten it<CR>")
    eventually(lambda: len(nvim.notices()) == 3 and not nvim.marks("rewrite"))


@pytest.mark.parametrize("command", ["lsp", "connect"])
def test_the_background_daemon_is_shared_with_the_shell(nvim, tiny_model, command):
    flags = ["--model", str(tiny_model("llama")), "--threads", "1"]
    nvim.set_up("", [""], cmd=["tokend", command, *flags], max_tokens=4)
    nvim.type("iabc")
    eventually(nvim.suggestion)
    nvim.type("<Esc>")
    assert "is loaded" in nvim.health() and not nvim.notices()
    assert len(json.loads(nvim.shell.output("tokend", "ps", "--json"))) == 1


def test_help_covers_the_interface_and_its_tags_are_current(nvim):
    nvim.set_up("", [""])
    manual = (PLUGIN / "doc/tokend.txt").read_text()
    (nvim.folder / "tokend.txt").write_text(manual)
    nvim.command("helptags .")
    assert (nvim.folder / "tags").read_text() == (PLUGIN / "doc/tags").read_text(), "run :helptags"
    functions = [f"tokend.{name}()" for name in nvim.get("vim.tbl_keys(require('tokend'))")]
    commands = [f":{name}" for name in nvim.get("vim.fn.getcompletion('Tokend', 'command')")]
    groups = [f"hl-{name}" for name in nvim.get("vim.fn.getcompletion('Tokend', 'highlight')")]
    assert commands and groups and all(f"*{tag}*" in manual for tag in functions + commands + groups)
    nvim.command("help tokend")
    assert nvim.lines() == manual.splitlines()


class TestRewrite:
    CODE = ("    def add(a, b):", "        return a + b")
    RENAMED = ("    def plus(a, b):", "        return a + b")
    KEYS = "ggjVj:TokendRewrite rename the function to plus<CR>"

    def test_it_is_applied_where_the_lines_are_now_or_previewed_or_set_aside(self, nvim, hub_model):
        nvim.set_up(hub_model(DEFAULT_MODEL), ["class Sums:", *self.CODE])
        nvim.command("set filetype=python")
        nvim.type(self.KEYS + "ggyyP")
        eventually(lambda: nvim.lines() == ["class Sums:", "class Sums:", *self.RENAMED])

        nvim.start_over(["class Sums:", *self.CODE])
        for ending, lines in [("TokendCancel", self.CODE), ("TokendApply", self.RENAMED)]:
            nvim.type(self.KEYS.replace("Rewrite", "Preview"))
            marks = eventually(lambda: nvim.marks("preview"))
            assert {row for _, row, _, _ in marks} == {1} and nvim.lines()[1:] == list(self.CODE)
            assert self.RENAMED[0] in str(marks) and "return" not in str(marks)
            nvim.command(ending)
            assert nvim.lines()[1:] == list(lines) and not nvim.marks("preview") and not nvim.marks("rewrite")

        nvim.start_over(["class Sums:", *self.CODE])
        nvim.type(self.KEYS + "G$rc")
        assert "register" in eventually(nvim.notices)[0]
        assert nvim.lines()[2] == "        return a + c" and self.RENAMED[0] in nvim.get("vim.fn.getreg()")

    def test_one_that_is_cut_short_or_cancelled_changes_nothing(self, nvim, tiny_model):
        nvim.set_up(tiny_model("llama"), ["class Sums:", *self.CODE], "--ctx", 400, held=True)
        nvim.type(self.KEYS)
        eventually(lambda: nvim.marks("rewrite") and nvim.status())
        nvim.command("TokendCancel")
        assert not nvim.marks("rewrite")
        nvim.let_go()
        nvim.type(self.KEYS)
        assert "cut short" in eventually(nvim.notices)[0]
        assert nvim.lines() == ["class Sums:", *self.CODE] and len(nvim.logged("commands", op="generate")) == 1
