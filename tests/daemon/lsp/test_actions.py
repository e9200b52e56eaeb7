"""Rewrites, as code actions and for a plugin's preview."""

import pytest
from lsp_rig import eventually, span

from tokend.daemon.lsp.actions import answer_seconds

CODE = "class A:\n    def f(self):\n        return 1\n\nrest = 2\n"
METHOD = span(1, 0, 3, 0)
ANSWER, REWRITTEN = "\ndef g(self):\n    return 1", "    def g(self):\n        return 1\n"
MODERN = {
    "textDocument": {"codeAction": {"resolveSupport": {"properties": ["edit"]}}},
    "workspace": {"workspaceEdit": {"documentChanges": True}},
    "window": {"workDoneProgress": True},
}


def diagnostic(range, message):
    return {"range": range, "message": message}


def test_actions_are_offered_for_a_selection_and_for_diagnostics_without_a_model(staged):
    editor, _ = staged(rewrites={"Rename": "Call it g."})
    editor.open(CODE)

    def titles(*arguments, **context):
        return [action["title"] for action in editor.actions(*arguments, **context)]

    wrong = [diagnostic(span(2, 15, 2, 16), "wrong\n  number")]
    assert titles(span(1, 4, 1, 5)) == titles(span(3, 0, 4, 0)) == []
    assert titles(METHOD, wrong) == ["Fix: wrong number (tokend)", "Rename (tokend)"]
    assert titles(METHOD, wrong, only=["refactor"]) == ["Rename (tokend)"]
    assert titles(METHOD, wrong, only=["source.fixAll"]) == []
    assert editor.call("tokend/status")["state"] == "stopped"


def test_a_resolved_action_is_a_versioned_edit_that_follows_its_text(staged):
    editor, daemon = staged(MODERN, rewrites={"Rename": "Call it g."})
    editor.open(CODE.replace("\n", "\r\n"))
    [action] = editor.actions(METHOD)
    asked, command = editor.send("codeAction/resolve", **action), daemon.next("generate")
    editor.insert(0, 0, "import os\r\n\r\n")
    editor.call("tokend/status")
    daemon.write(command, ANSWER)
    daemon.end(command, finish="stop")
    edit = {"range": span(3, 0, 5, 0), "newText": REWRITTEN.replace("\n", "\r\n")}
    change = {"textDocument": {**editor.document, "version": 1}, "edits": [edit]}
    assert editor.result(asked)["edit"] == {"documentChanges": [change]} and "command" not in editor.result(asked)
    assert "def f(self):\n    return 1" in command["prediction"] and "Call it g." in command["messages"][0]["content"]


@pytest.mark.parametrize("capabilities", [{}, {**MODERN, "workspace": {"applyEdit": True}}])
def test_a_command_applies_a_fix_which_may_delete_its_line(staged, capabilities):
    editor, daemon = staged(capabilities)
    editor.open(CODE)
    for answer, text in [("\nreturn 2", "        return 2\n"), ("", "")]:
        [action] = editor.actions(span(2, 15, 2, 15), [diagnostic(span(2, 15, 2, 16), "expected 2")])
        assert action["command"]["command"] in editor.offers["executeCommandProvider"]["commands"]
        assert not capabilities or editor.call("codeAction/resolve", **action) == action
        asked, command = editor.send("workspace/executeCommand", **action["command"]), daemon.answer(answer)
        assert editor.result(asked) is None and "expected 2" in command["messages"][0]["content"]
        edit = {"range": span(2, 0, 3, 0), "newText": text}
        wanted = {"edit": {"changes": {editor.document["uri"]: [edit]}}, "label": "tokend"}
        eventually(lambda wanted=wanted: wanted in editor.heard("workspace/applyEdit"))


def test_eglot_is_not_kept_waiting_and_may_refuse_the_edit(staged):
    editor, daemon = staged({"workspace": {"applyEdit": True}}, name="Eglot")
    editor.on_edit = {"error": {"code": -32603, "message": "User cancelled server edit"}}
    editor.open(CODE)
    assert editor.call("workspace/executeCommand", **editor.actions(METHOD)[0]["command"]) is None
    daemon.answer(ANSWER)
    assert eventually(editor.warnings) == ["tokend: the editor did not apply the rewrite: User cancelled server edit"]


def test_only_an_editor_that_takes_edits_at_any_time_is_answered_before_the_edit():
    assert answer_seconds(None, applies_edits=None) is None
    assert 0 < answer_seconds(None, applies_edits=True) < 10


def test_a_comment_in_the_selection_is_an_instruction_and_goes_with_it(staged):
    editor, daemon = staged(MODERN, rewrites={})
    editor.open(CODE.replace("    def", "    # TODO: call\n    # it g\n    def"))
    [action] = editor.actions(span(1, 4, 4, 16))
    asked, question = editor.send("codeAction/resolve", **action), daemon.answer(ANSWER)["messages"][0]["content"]
    assert action["title"] == "Do: call it g (tokend)" and "\ncall it g\n" in question and "#" not in question
    assert editor.result(asked)["edit"]["documentChanges"][0]["edits"] == [
        {"range": span(1, 0, 5, 0), "newText": REWRITTEN}
    ]


def test_a_rewrite_that_is_cut_short_crossed_or_cancelled_changes_nothing_and_says_why(staged):
    editor, daemon = staged({"window": {"workDoneProgress": True}})
    editor.open(CODE)

    def begin():
        return editor.send("workspace/executeCommand", **editor.actions(METHOD)[0]["command"])

    for count, (text, finish) in enumerate(
        [(ANSWER, "length"), ("\n", "eos"), ("\ndef f(self):\n    return 1", "stop")]
    ):
        begin()
        daemon.answer(text, finish)
        eventually(lambda count=count: editor.warnings()[count:])
    asked, command = begin(), daemon.next("generate")
    editor.insert(2, 16, "0")
    editor.call("tokend/status")
    daemon.write(command, ANSWER)
    daemon.end(command, finish="stop")
    eventually(lambda: editor.warnings()[3:])
    editor.call("workspace/executeCommand", command="tokend.rewrite", arguments=[10**9])
    causes = ["cut short (length)", "wrote nothing", "as it was", "edited during the rewrite", "choose it again"]
    assert all(cause in warning for cause, warning in zip(causes, editor.warnings(), strict=True))

    asked, command = begin(), daemon.next("generate")
    editor.notify("$/cancelRequest", id=asked)
    assert editor.response(asked)["error"]["code"] == -32800 and daemon.next("cancel")["target"] == command["id"]

    asked, command = begin(), daemon.next("generate")
    token = editor.heard("window/workDoneProgress/create")[-1]["token"]
    eventually(lambda: any(each["token"] == token for each in editor.heard("$/progress")))
    editor.notify("window/workDoneProgress/cancel", token=token)
    assert daemon.next("cancel")["target"] == command["id"] and editor.result(asked) is None
    assert editor.heard("workspace/applyEdit") == []


def test_a_plugin_gets_the_text_for_any_instruction_as_it_is_written(staged):
    editor, daemon = staged()
    editor.open(CODE)

    def begin():
        asked = editor.send("tokend/rewrite", textDocument=editor.document, range=METHOD, instruction="g", token=1)
        return asked, daemon.next("generate")

    for edited, place in [(False, {"range": METHOD}), (True, {})]:
        asked, command = begin()
        if edited:
            editor.insert(1, 9, "f")
            editor.call("tokend/status")
        daemon.write(command, ANSWER)
        daemon.end(command, finish="stop")
        assert editor.result(asked) == {"text": REWRITTEN, **place}
    assert editor.heard("tokend/partial")[0] == {"token": 1, "text": REWRITTEN}
    asked, command = begin()
    daemon.end(command, finish="context")
    assert "cut short" in editor.response(asked)["error"]["message"] and editor.heard("workspace/applyEdit") == []


def test_text_with_a_fence_gets_a_longer_one_whose_language_is_not_part_of_the_answer(staged):
    editor, daemon = staged()
    editor.open("```sh\nls\n```\n", "README", language="")
    asked = editor.send("tokend/rewrite", textDocument=editor.document, range=span(0, 0, 3, 0), instruction="pwd")
    assert daemon.answer("markdown\n```sh\npwd\n```")["stop"] == "\n````"
    assert editor.result(asked)["text"] == "```sh\npwd\n```\n"


def test_an_answer_that_only_copies_other_lines_is_refused(staged):
    editor, daemon = staged()
    editor.open(CODE + "last = 3\n")
    asked = editor.send("tokend/rewrite", textDocument=editor.document, range=span(5, 0, 6, 0), instruction="g")
    daemon.answer("\ndef f(self):\n    return 1")
    assert "only copied" in editor.response(asked)["error"]["message"]


def test_a_model_with_no_template_points_to_the_rewrite_model(staged):
    editor, _ = staged(model={"features": ["infill"]})
    editor.open(CODE)
    asked = editor.send("tokend/rewrite", textDocument=editor.document, range=METHOD, instruction="g")
    assert "--rewrite-model" in editor.response(asked)["error"]["message"]
