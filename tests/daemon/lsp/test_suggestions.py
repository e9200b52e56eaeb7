"""What the server asks of the daemon for each keystroke, and what it makes of the answer."""

import pytest
from lsp_rig import eventually, position, span

CODE = "def main():\n    x = \n    print(x)\n"
LONG = "".join(f"value_{row} = {row}\n" for row in range(400))


def cancelled(daemon, command):
    return any(each["op"] == "cancel" and each["target"] == command["id"] for each in daemon.commands)


def test_a_line_is_finished_and_an_empty_one_or_a_request_gets_a_block(staged):
    editor, daemon = staged(max_lines=5, max_tokens=9)
    assert editor.offers["inlineCompletionProvider"] == {} and "completionProvider" not in editor.offers
    editor.open(CODE)
    asked, command = editor.ask(1, 8), daemon.answer("1")
    assert editor.result(asked)["items"] == [{"insertText": "1", "range": span(1, 8, 1, 8)}]
    infill = {"prefix": "def main():\n", "suffix": "\n    print(x)\n", "typed": "    x = ", "name": "src/main.py"}
    wanted = {"infill": infill, "max_lines": 1, "max_tokens": 9, "heal": True, "disk_cache": False}
    assert command.items() >= {**wanted, "priority": "interactive"}.items()

    asked, command = editor.ask(1, 8, explicit=True), daemon.answer("1\n    x += 1\n    print(x)\n    more()")
    assert (editor.suggestion(asked), command["max_lines"], command["min_indent"]) == ("1\n    x += 1", 5, 4)
    assert editor.suggestion(editor.ask(1, 8)) == "1"

    editor.insert(1, 8, "2\n    ")
    asked, command = editor.ask(2, 4), daemon.answer("a()\n    b()")
    assert editor.suggestion(asked) == "a()\n    b()" and command["infill"] == {**infill, "typed": "    x = 2\n    "}
    assert daemon.count("prefill") == 1 and editor.warnings() == []


def test_typing_along_a_suggestion_asks_nothing_of_the_daemon(staged):
    editor, daemon = staged(warm=True)
    editor.open("def main():\n    \n")
    asked, _ = editor.ask(1, 4), daemon.answer("f(a)\n    g()")
    assert editor.suggestion(asked) == "f(a)\n    g()"
    commands = len(daemon.commands)
    for edit, text, cursor, left in [
        (span(1, 4, 1, 4), "f", (1, 5), "(a)\n    g()"),
        (span(1, 5, 1, 5), "()", (1, 6), "a"),  # the editor closes the bracket
        (span(1, 5, 1, 7), "", (1, 5), "(a)\n    g()"),
        (span(1, 5, 1, 5), "(a)\n    ", (2, 4), "g()"),
        (span(2, 4, 2, 4), "g()", (2, 7), ""),
    ]:
        editor.edit(edit, text)
        assert editor.suggestion(editor.ask(*cursor)) == left
    assert len(daemon.commands) == commands


def test_a_plugin_sees_the_text_grow_and_can_type_along_it_meanwhile(staged):
    editor, daemon = staged()
    editor.open(CODE)
    files = [{"name": "notes.md", "text": "x is a sum\n"}]
    first = editor.send("tokend/suggest", textDocument=editor.document, position=position(1, 8), files=files, token=7)
    daemon.write(command := daemon.next("generate"), "sum(")
    editor.until(lambda message: message.get("params") == {"token": 7, "text": "sum("})
    editor.insert(1, 8, "s")
    second = editor.send(
        "tokend/suggest", textDocument=editor.document, position=position(1, 9), files=files, token="b"
    )
    editor.notify("$/cancelRequest", id=first)
    editor.until(lambda message: message.get("params") == {"token": "b", "text": "um("})
    daemon.write(command, "xs)")
    daemon.end(command, finish="eos")
    assert editor.result(second) == {"text": "um(xs)"}
    assert command["infill"]["files"] == files and (daemon.count("generate"), daemon.count("cancel")) == (1, 0)


def test_a_cancel_or_a_new_key_stops_the_answer_but_not_the_computing_of_its_window(staged):
    editor, daemon = staged()
    daemon.hold_prefills = True
    editor.open(CODE)
    first, window, answer = editor.ask(1, 8), daemon.next("prefill"), daemon.next("generate")
    editor.insert(1, 8, "a")
    second, later = editor.ask(1, 9), daemon.next("generate")
    assert editor.suggestion(first) == "" and cancelled(daemon, answer)
    editor.notify("$/cancelRequest", id=second)
    assert editor.response(second)["error"]["code"] == -32800
    eventually(lambda: cancelled(daemon, later))
    assert not cancelled(daemon, window) and daemon.count("prefill") == 1 and window["session"] == answer["session"]


def test_an_idle_moment_computes_the_next_prompt_which_a_request_takes_over_or_stops(staged):
    editor, daemon = staged(warm=True)
    daemon.hold_prefills = True
    editor.open(LONG)

    def warmed(row):
        while f"value_{row - 1} " not in (command := daemon.next("prefill"))["infill"].get("prefix", "")[-20:]:
            pass
        return command

    assert editor.actions(span(200, 3, 200, 3)) == []  # which editors ask wherever the cursor rests
    ahead = warmed(200)
    editor.insert(200, 15, "\n")
    asked, command = editor.ask(201, 0), daemon.answer("x")
    assert editor.suggestion(asked) == "x" and ahead["priority"] == "background" and not cancelled(daemon, ahead)
    assert command["infill"] == {**ahead["infill"], "typed": "value_200 = 200\n"}

    editor.notify("tokend/cursor", textDocument=editor.document, position=position(50, 0))
    ahead = warmed(50)
    asked, _ = editor.ask(300, 0), daemon.answer("x")
    assert editor.suggestion(asked) == "x" and cancelled(daemon, ahead)


def test_recent_files_are_shown_and_a_change_in_one_waits_for_an_idle_moment(staged):
    editor, daemon = staged()
    editor.open("SECRET=1\n", ".env")
    editor.open("def weigh(): ...\n", "lib/scales.py")
    other = editor.document
    editor.open(CODE)
    main, files = editor.document, [{"name": "lib/scales.py", "text": "def weigh(): ...\n"}]

    def shown():
        editor.insert(1, 8, "a")
        asked, command = editor.ask(1, 8), daemon.answer("1")
        editor.result(asked)
        return command["infill"]["files"]

    assert shown() == files
    editor.document = other
    editor.insert(0, 0, "# new\n")
    editor.document = main
    assert shown() == files
    editor.notify("workspace/didChangeConfiguration", settings={"tokend": {"warm": True}, "other": {"a": 1}})
    editor.actions(span(1, 6, 1, 6))
    at_the_end, at_the_cursor = daemon.next("prefill")["infill"], daemon.next("prefill")["infill"]
    assert at_the_end["suffix"].startswith("\n") and at_the_cursor["suffix"].startswith("= aa")
    assert shown() == at_the_end["files"] == [{**files[0], "text": "# new\ndef weigh(): ...\n"}]


@pytest.mark.parametrize(("encodings", "column"), [(None, 10), (["utf-8"], 13), (["utf-32", "utf-16"], 9)])
def test_positions_are_in_the_agreed_encoding_and_lines_end_as_the_documents_do(staged, encodings, column):
    editor, daemon = staged({"general": {"positionEncodings": encodings}})
    editor.open("a\fb\u2028c\r\né = '😀' +\r\nend\r\n")
    editor.insert(1, column, " ")
    asked, command = editor.ask(1, column + 1, explicit=True), daemon.answer("1\nnext()")
    assert editor.result(asked)["items"] == [{"insertText": "1\r\nnext()", "range": span(1, column + 1, 1, column + 1)}]
    texts = [command["infill"][part] for part in ("prefix", "typed", "suffix")]
    assert texts == ["a\fb\u2028c\n", "é = '😀' + ", "\nend\n"]


def test_a_file_of_many_megabytes_that_is_not_all_utf8_gets_a_small_prompt(staged):
    editor, daemon = staged()
    editor.open(b"# Latin-1: \xe9\n".decode(errors="surrogateescape") + LONG[12:] + LONG * 1499)
    for column, letter in enumerate("a_new_name = "):
        editor.insert(300_000, column, letter)
    asked, infill = editor.ask(300_000, 13), daemon.answer("1")["infill"]
    assert editor.suggestion(asked) == "1" and infill["typed"] == "a_new_name = "
    assert infill["prefix"].endswith("value_399 = 399\n") and len(infill["prefix"] + infill["suffix"]) < 4000


def test_a_blank_document_gets_a_suggestion_only_on_request_and_another_files_name_ends_it(staged):
    editor, daemon = staged()
    editor.open("package main\n", "a.go")
    editor.open("\n")
    assert editor.suggestion(editor.ask(0, 0)) == "" and daemon.count("generate") == 0
    asked, command = editor.ask(0, 0, explicit=True), daemon.answer("import os")
    assert editor.suggestion(asked) == "import os" and command["stop"] == ["\nsrc/main.py\n", "\na.go\n"]


def test_a_suggestion_continues_the_item_chosen_in_the_editors_menu(staged):
    editor, daemon = staged()
    editor.open("os.pa\n")
    asked = editor.ask(0, 5, selectedCompletionInfo={"range": span(0, 3, 0, 5), "text": "path"})
    assert daemon.answer(".join(a)")["infill"]["typed"] == "os.path"
    assert editor.result(asked)["items"] == [{"insertText": "path.join(a)", "range": span(0, 3, 0, 5)}]


def test_an_editor_with_inline_completion_gets_items_too_if_it_asks(staged):
    editor, daemon = staged()
    editor.open("x = \n")
    asked = editor.send("textDocument/completion", textDocument=editor.document, position=position(0, 4))
    daemon.answer("1")
    assert [item["label"] for item in editor.result(asked)["items"]] == ["1"]


def test_completion_items_begin_with_the_word_that_editors_filter_by(staged):
    editor, daemon = staged({})
    assert "." in editor.offers["completionProvider"]["triggerCharacters"]

    def items(text, column, answer, language="python"):
        editor.open(text, language=language)
        asked = editor.send("textDocument/completion", textDocument=editor.document, position=position(0, column))
        daemon.answer(answer)
        assert editor.result(asked)["isIncomplete"]
        return [
            (item["filterText"], item["textEdit"]["newText"], item["textEdit"]["range"])
            for item in editor.result(asked)["items"]
        ]

    assert items("x = self.größ\n", 13, "e + 1") == [("größe + 1", "größe + 1", span(0, 9, 0, 13))]
    assert items("(save-ex)\n", 8, "cursion)", "emacs-lisp") == [("save-excursion", "save-excursion", span(0, 1, 0, 8))]
    assert [text for _, text, _ in items("  \r\nend()\r\n", 2, "a()\n  b()")] == ["a()", "a()\r\n  b()"]
    assert items("x = 1\n", 5, "") == []


def test_an_error_is_told_once_and_a_prompt_that_does_not_fit_is_halved(staged):
    editor, daemon = staged(model={"context": 512})
    editor.open(LONG)
    for _ in range(2):
        asked = editor.ask(200, 0)
        daemon.send(event="error", id=daemon.next("generate")["id"], code="out_of_memory", message="no room")
        assert editor.suggestion(asked) == ""
    asked, long = editor.ask(200, 0), daemon.next("generate")
    daemon.send(event="error", id=long["id"], code="context_overflow", message="too long")
    assert len(daemon.answer("x")["infill"]["prefix"]) < len(long["infill"]["prefix"])
    assert editor.suggestion(asked) == "x" and editor.warnings() == ["tokend: no room"]
    asked = editor.ask(100, 0)
    daemon.send(event="error", id=daemon.next("generate")["id"], code="out_of_memory", message="again")
    assert editor.suggestion(asked) == "" and editor.warnings()[1:] == ["tokend: again"]


def test_bad_settings_and_bad_requests_are_refused_by_name(staged):
    editor, daemon = staged()
    editor.notify("workspace/didChangeConfiguration", settings={"tokend": {"max_line": 3}})
    editor.notify("workspace/didChangeConfiguration", settings={"tokend": {"max_lines": 0}})
    unknown, too_low = editor.warnings()
    assert "`max_line`" in unknown and "max_lines" in too_low
    editor.document = {"uri": "file:///never-opened"}
    assert "is not open" in editor.response(editor.ask(0, 0))["error"]["message"]
    for method in ("tokend/suggest", "textDocument/inlineCompletion"):
        error = editor.response(editor.send(method, textDocument=editor.document))["error"]
        assert error["code"] == -32602 and "position" in error["message"]
    assert editor.call("tokend/status")["state"] == "stopped" and daemon.commands == []
