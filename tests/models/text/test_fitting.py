"""No message is lost, whatever a template refuses or passes over."""

import random

import pytest
from jinja2.exceptions import SecurityError

from tokend.models.text.messages import prepare_messages
from tokend.models.text.template_worker import render

CALLS = "{% for c in m.tool_calls or [] %}({{ c.function.name }} {{ c.function.arguments | tojson }}){% endfor %}"
TURN = "<{{ m.role }}>{{ m.content }}"
TOOLS = "{% for t in tools or [] %}{{ t | tojson }}{% endfor %}"


def each(body):
    return "{% for m in messages %}" + body + "{% endfor %}"


def refuse(condition, words="no"):
    return f"{{% if {condition} %}}{{{{ raise_exception('{words}') }}}}{{% endif %}}"


# Each has one habit of some real template.
TEMPLATES = {
    "takes anything": TOOLS + each(TURN + CALLS),
    "passes over other roles": each(
        "{% if m.role in ('system', 'user', 'assistant', 'tool') %}" + TURN + CALLS + "{% endif %}"
    ),
    "keeps the last system message": "{{ (messages | selectattr('role', 'eq', 'system') | list or [{}])[-1].content }}"
    + each("{% if m.role != 'system' %}" + TURN + CALLS + "{% endif %}"),
    "wants system first": each(refuse("m.role == 'system' and not loop.first") + TURN + CALLS),
    "wants system first and objects": each(
        refuse("m.role == 'system' and not loop.first")
        + "{% for c in m.tool_calls or [] %}"
        + refuse("c.function.arguments is string", "not an object")
        + "{% endfor %}"
        + TURN
        + CALLS
    ),
    "refuses two calls": each(refuse("m.tool_calls and m.tool_calls | length > 1") + TURN + CALLS),
    "shows the first call": each(TURN + CALLS.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]")),
    "shows no calls": each(TURN),
    "wants short ids": each(
        "{% for c in m.tool_calls or [] %}"
        + refuse("c.id | length != 9")
        + "{% endfor %}"
        + refuse("m.role == 'tool' and m.tool_call_id | length != 9")
        + TURN
        + CALLS
    ),
    "wants strings and nulls": each(
        "{% if m.content is none %}{% for c in m.tool_calls %}"
        "{{ '(' + c.function.name + c.function.arguments }}{% endfor %}"
        "{% else %}" + TURN + "{% endif %}"
    ),
    "wants two roles in turn": each(refuse("m.role != loop.cycle('user', 'assistant')") + TURN),
    "wants descriptions": "{% for t in tools or [] %}{{ t.function.name + t.function.description }}{% endfor %}"
    + each(TURN + CALLS),
}


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(*names):
    calls = [{"id": f"call_{name}", "function": {"name": name, "arguments": {"of": f"{name}-arg"}}} for name in names]
    return said("assistant", None, tool_calls=calls)


def rendered(template, messages, tools=None):
    return render(TEMPLATES[template], {"messages": prepare_messages(messages), "tools": tools})[:2]


@pytest.mark.parametrize("template", TEMPLATES)
def test_every_text_and_call_of_a_random_conversation_is_shown_once(template):
    rng = random.Random(0)
    for _ in range(60):
        messages, wanted = [], []
        for index in range(rng.randint(1, 7)):
            role = rng.choice(["system", "developer", "user", "user", "assistant", "function", "calls", "calls"])
            if role != "calls":
                wanted.append(f"text{index}.")
                messages.append(said(role, wanted[-1]))
                continue
            names = [f"f{index}x{place}" for place in range(rng.randint(1, 3))]
            results = [said("tool", f"{name}-result", tool_call_id=f"call_{name}") for name in names]
            messages += [calling(*names), *rng.sample(results, len(results))]
            wanted += [f"{name}-{part}" for name in names for part in ("arg", "result")]
        text, omitted = rendered(template, messages)
        assert omitted == [] and [text.count(part) for part in wanted] == [1] * len(wanted), (messages, text)


RESULTS = [said("tool", "G", tool_call_id="call_g"), said("tool", "F", tool_call_id="call_f")]


@pytest.mark.parametrize(
    ("template", "messages", "text"),
    [
        ("takes anything", [said("developer", "D"), said("user", "A"), said("user", "B")], "<system>D<user>A<user>B"),
        (
            "wants system first",
            [said("system", "S"), said("developer", "D"), said("user", "U")],
            "<system>S\n\nD<user>U",
        ),
        (
            "wants system first",
            [said("user", "U"), said("assistant", "A"), said("system", "S")],
            "<user>U<assistant>A<user>S",
        ),
        ("wants two roles in turn", [said("system", "S"), said("user", "U")], "<user>S\n\nU"),
        ("wants two roles in turn", [said("assistant", "A"), said("user", "U")], "<user><assistant>A<user>U"),
        ("passes over other roles", [said("function", "R")], "<tool>R"),
        (
            "refuses two calls",
            [calling("f", "g"), *RESULTS],
            '<assistant>(f {"of": "f-arg"})<tool>F<assistant>(g {"of": "g-arg"})<tool>G',
        ),
        (
            "takes anything",
            [calling("f", "g"), *RESULTS],
            '<assistant>(f {"of": "f-arg"})(g {"of": "g-arg"})<tool>F<tool>G',
        ),
        (
            "takes anything",
            [calling("f", "f"), RESULTS[1], RESULTS[1] | {"content": "again"}],
            '<assistant>(f {"of": "f-arg"})(f {"of": "f-arg"})<tool>F<tool>again',
        ),
        (
            "wants system first and objects",
            [calling("f"), RESULTS[1], said("system", "S")],
            '<assistant>(f {"of": "f-arg"})<tool>F<user>S',
        ),
        ("shows no calls", [calling("f"), RESULTS[1]], '<assistant>{"name": "f", "arguments": {"of": "f-arg"}}<tool>F'),
    ],
)
def test_the_nearest_form_is_used(template, messages, text):
    assert rendered(template, messages) == (text, [])


def test_a_tool_is_completed_only_for_a_template_that_needs_it():
    tools, messages = [{"name": "f"}], [said("user", "U")]
    assert rendered("takes anything", messages, tools) == ('{"name": "f"}<user>U', [])
    assert rendered("wants descriptions", messages, tools) == ("f<user>U", [])


def test_kimis_calls_are_named_in_their_ids():
    calls = "{% for c in m.tool_calls or [] %}{{ c.id }}<|tool_call_argument_begin|>"
    calls += "{{ c.function.arguments.of }};{% endfor %}"
    variables = {"messages": prepare_messages([calling("f", "g"), *RESULTS]), "tools": None}
    text, omitted, _ = render(each(calls + "{{ m.tool_call_id }}{{ m.content }}"), variables)
    shown = "functions.f:0 f-arg;functions.g:1 g-arg;functions.f:0Ffunctions.g:1G"
    assert (text.replace("<|tool_call_argument_begin|>", " "), omitted) == (shown, [])


def test_a_template_may_change_its_own_lists_and_no_others():
    queue = "{% set queue = namespace(names=[]) %}" + each(
        "{% for c in m.tool_calls or [] %}{% set _ = queue.names.append(c.function.name) %}{% endfor %}"
        "{% if m.role == 'tool' %}{{ queue.names.pop(0) }}={{ m.content }};{% endif %}"
    )
    variables = {"messages": prepare_messages([calling("f", "g"), *RESULTS]), "tools": None}
    assert [render(queue + "{{ queue.names }}", variables) for _ in range(2)] == [("f=F;g=G;[]", [], [])] * 2
    for change in "messages.pop()", "messages[0].tool_calls.append(1)", "[].__class__.append(messages, 1)":
        with pytest.raises(SecurityError):
            render(f"{{{{ {change} }}}}", variables)


def test_what_no_form_shows_is_named():
    messages = [said("user", "A"), said("assistant", "B"), said("user", "C")]
    assert rendered("shows no calls", messages, [{"name": "f"}]) == ("<user>A<assistant>B<user>C", ["tools"])
    last_only = render("{{ messages[-1].content }}", {"messages": messages, "tools": None})
    assert last_only == ("C", ["messages[0]", "messages[1]"], [])


@pytest.mark.parametrize(
    ("content", "omitted"),
    [("Write </think> to end it.", ["messages[1]"]), ("<think>Hm.</think>B", []), ("Hm.\n</think>\n\nB", [])],
)
def test_an_answer_that_is_taken_for_reasoning_is_named(content, omitted):
    messages = [said("user", "A"), said("assistant", content), said("user", "C")]
    assert render(each("{{ m.content.split('</think>')[-1] }}"), {"messages": messages, "tools": None})[1] == omitted
    assert rendered("takes anything", messages)[1] == []
