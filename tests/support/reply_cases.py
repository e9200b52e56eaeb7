"""Replies by convention: the text, then its content, reasoning and calls."""

import json
import re

from speakers import CALL_BEGIN, CALL_END, CALLS_BEGIN, CALLS_END, DSML, KIMI, SEP, tool

PROPERTIES = {
    "zip": {"type": "string"},
    "days": {"type": "integer"},
    "note": {"type": ["string", "null"]},
    "hot": {"type": "boolean"},
    "more": {},
}
TOOLS = [tool("weather", properties=PROPERTIES), tool("weather.now", properties={})]
ARGUMENTS = '{"zip": "é"}'
CALL = f'{{"name": "weather", "arguments": {ARGUMENTS}}}'
LLAMA_CALL = CALL.replace("arguments", "parameters")
TAGGED = f"<tool_call>\n{CALL}\n</tool_call>"
FUNCTION = "<function=weather>\n<parameter=zip>\né\n</parameter>\n</function>"
XML = f"<tool_call>\n{FUNCTION}\n</tool_call>"
GEMMA = '<|tool_call>call:weather{zip:<|"|>é<|"|>}<tool_call|>'
GLM = "<tool_call>weather<arg_key>zip</arg_key><arg_value>é</arg_value></tool_call>"
LFM = '<|tool_call_start|>[weather(zip="é")]<|tool_call_end|>'
ANALYSIS = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant"
WEATHER, NOW = ("weather", {"zip": "é"}), ("weather.now", {})
MORE = {"a b": [1, -2.5, True, None, "x'\"\\\n"], "c": {}}


def calls(text, *made):
    return text, "", None, list(made or [WEATHER])


def answer(text):
    return text, text, None, []


def dsml(*invokes, block="function_calls"):
    return re.sub("</?", rf"\g<0>{DSML}", "\n".join([f"<{block}>", *invokes, f"</{block}>"]))


def invoke(name, **values):
    lines = [
        f'<parameter name="{key}" string="{json.dumps(type(value) is str)}">'
        f"{value if type(value) is str else json.dumps(value)}</parameter>"
        for key, value in values.items()
    ]
    return "\n".join([f'<invoke name="{name}">', *lines, "</invoke>"])


def kimi(name, number, arguments):
    return f"{KIMI[1]}functions.{name}:{number}{KIMI[2]}{arguments}{KIMI[3]}"


_THINKING = {
    "reasoning": ("<think>\nhm\n</think>\n\nHi", "Hi", "hm", []),
    "empty reasoning": ("<think>\n\n</think>\n\nHi", "Hi", None, []),
    "reasoning cut short": ("<think>\nhm", "", "hm", []),
    "only the closing tag": ("</think>Hi", "Hi", None, []),
    "a tag in the answer": answer("Write <think>x</think>"),
}
_HERMES = {
    "two calls": (f"Wait.\n{TAGGED}\n{TAGGED}", "Wait.", None, [WEATHER] * 2),
    "text after a call": (f"{TAGGED}\nDone. ", "Done.", None, [WEATHER]),
    "a call in a closed thought": (f"<think>{TAGGED}</think>No", "No", TAGGED, []),
    "a call that a thought goes on from": (f"<think>{TAGGED} or not", "", f"{TAGGED} or not", []),
    "a call in an unclosed thought": (f"<think>hm\n{TAGGED}\n", "", "hm", [WEATHER]),
    "a thought closed after its call": (f"<think>hm\n{TAGGED}\n</think>\n", "", "hm", [WEATHER]),
    "a thought that mentions the tag": (
        f"<think>Use <tool_call> now</think>{TAGGED}",
        "",
        "Use <tool_call> now",
        [WEATHER],
    ),
    "a tag in an argument": calls(TAGGED.replace("é", "</tool_call>"), ("weather", {"zip": "</tool_call>"})),
    "no opening tag": calls(f"{CALL}\n</tool_call>"),
    "no closing tag": calls(f"<tool_call>{CALL}"),
    "a fence around the tags": calls(f"```xml\n{TAGGED}\n```"),
    "cut short": answer('<tool_call>\n{"name": "wea'),
}
# Replies that a grammar lets through. Every convention must also read those under "all".
HELD = {
    "all": {
        "plain text is untouched": answer(" Hi 🦉 <b> [a](b) `c`\n"),
        "json that is no call": answer('{"name": "Paris", "arguments": {}}\n[1]\n{"name": "weather"}'),
        "a tool's definition": answer('{"name": "weather", "description": "Rain", "parameters": {}}'),
        "other code in a fence": answer("```json\n{'a': 1}\n```\n"),
        "a call in a fence": (f"So:\n```json\n{CALL}\n```\n", "So:", None, [WEATHER]),
        "an example of a call": answer(f"So:\n```json\n{CALL}\n```\nis how."),
        "a call in a sentence": answer(f"Send {CALL}"),
        "bare calls": calls(f"{LLAMA_CALL}; {CALL}\n", WEATHER, WEATHER),
        "a bare list": calls(f"[{CALL}, {CALL}]", WEATHER, WEATHER),
    },
    "qwen-json": {
        **_THINKING,
        **_HERMES,
        "a fence inside the tags": calls(f"<tool_call>\n```json\n{CALL}\n```\n</tool_call>"),
    },
    "qwen-xml": {
        "two calls": (f"<think>hm</think>\n\nWait.\n\n{XML}\n{XML}", "Wait.", "hm", [WEATHER] * 2),
        "typed by the schema": calls(
            "<tool_call>\n<function=weather>\n<parameter=days>\n3\n</parameter>\n<parameter=zip>\n123\n</parameter>\n"
            "<parameter=note>\n a</parameter>\nb\n\n</parameter>\n<parameter=hot>\nTrue\n</parameter>\n"
            '<parameter=more>\n{"a": [1]}\n</parameter>\n</function>\n</tool_call>',
            ("weather", {"zip": "123", "days": 3, "note": " a</parameter>\nb\n", "hot": True, "more": {"a": [1]}}),
        ),
        "null": calls(XML.replace("zip", "note").replace("é", "null"), ("weather", {"note": None})),
        "no arguments": calls("<tool_call>\n<function=weather.now>\n</function>\n</tool_call>", NOW),
        "no opening tag": calls(f"{FUNCTION}\n</tool_call>"),
        "no tags": (f"Wait.\n{FUNCTION}\nDone.", "Wait.\nDone.", None, [WEATHER]),
        "in an unclosed thought": (f"<think>hm\n{XML}\n{XML}", "", "hm", [WEATHER] * 2),
        "in a fence": calls(f"```xml\n{FUNCTION}\n```"),
        "a mention": answer("Write <function=name> first."),
        "cut short": answer(XML[:-30]),
    },
    "glm": {
        "two calls": (f"<think>hm</think>Wait.{GLM}{GLM}", "Wait.", "hm", [WEATHER] * 2),
        "on lines": calls(
            "<tool_call>weather\n<arg_key>days</arg_key>\n<arg_value>3</arg_value>\n"
            "<arg_key>zip</arg_key>\n<arg_value>3\n</arg_value>\n</tool_call>",
            ("weather", {"days": 3, "zip": "3\n"}),
        ),
        "empty": calls(GLM.replace("é", ""), ("weather", {"zip": ""})),
        "no arguments": calls("<tool_call>weather.now</tool_call>", NOW),
        "in an unclosed thought": (f"<think>hm{GLM}", "", "hm", [WEATHER]),
    },
    "gemma4": {
        "reasoning": ("<|channel>thought\nhm\n<channel|>Hi", "Hi", "hm", []),
        "stray markers": (
            "<|channel><|channel>thought\nhm<channel|>Hi<|channel>thought\n<channel|><channel|>",
            "Hi",
            "hm",
            [],
        ),
        "two calls": (f"Wait.{GEMMA}{GEMMA}", "Wait.", None, [WEATHER] * 2),
        "nested": calls(
            '<|tool_call>call:weather{days:3,more:{<|"|>a b<|"|>:[1,-2.5,true,None,<|"|>x\'"\\\n<|"|>],c:{}},'
            'zip:<|"|><|"|>}<tool_call|>',
            ("weather", {"days": 3, "more": MORE, "zip": ""}),
        ),
        "no arguments": calls("<|tool_call>call:weather.now{}<tool_call|>", NOW),
        "in an unclosed thought": (f"<|channel>thought\nhm{GEMMA}", "", "hm", [WEATHER]),
    },
    "gpt-oss": {
        "reasoning": (f"{ANALYSIS}<|channel|>final<|message|>Hi<|return|>", "Hi", "hm", []),
        "a call": (
            f"{ANALYSIS}<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}<|call|>",
            *("", "hm", [WEATHER]),
        ),
        "recipient first": calls(f" to=functions.weather<|channel|>commentary json<|message|>{ARGUMENTS}<|call|>"),
        "a call from analysis": calls("<|channel|>analysis to=functions.weather.now<|message|>{}", NOW),
        "no namespace": calls(f"<|channel|>commentary to=weather<|message|>{ARGUMENTS}"),
        "a preamble": (
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant<|channel|>final<|message|>Hi",
            *("Wait.\n\nHi", None, []),
        ),
        "two thoughts": (ANALYSIS * 2, "", "hm\n\nhm", []),
        "a stray channel": ("<|channel|>commentary to=assistant<|channel|>final<|message|>Hi", "Hi", None, []),
        "a stray format": ("<|channel|>final <|constrain|>yaml<|message|>Hi", "Hi", None, []),
        "a built-in tool": ("<|channel|>analysis to=python code<|message|>print(1)", "print(1)", None, []),
        "no message marker": ("<|channel|>final Hi there", "Hi there", None, []),
        "no header": answer("to be"),
        "cut in a header": ("<|channel|>analysis<|message|>hm<|end|><|start|>assis", "", "hm", []),
    },
    "llama3": {
        "bare": calls(LLAMA_CALL),
        "with a type": calls('{"type": "function", ' + LLAMA_CALL[1:]),
        "tagged": calls(f"<|python_tag|>{LLAMA_CALL}; {LLAMA_CALL}\n", WEATHER, WEATHER),
        "function tag": calls(f"<function=weather>{ARGUMENTS}</function>"),
        "built in": calls('<|python_tag|>search.call(query="a")', ("search", {"query": "a"})),
        "code": ("<|python_tag|>import os", "import os", None, []),
    },
    "mistral": {
        "two calls": (
            f"[THINK]hm[/THINK]Wait.{f'[TOOL_CALLS]weather[ARGS]{ARGUMENTS}' * 2}",
            "Wait.",
            "hm",
            [WEATHER] * 2,
        ),
        "with an id": calls("[TOOL_CALLS]weather.now[CALL_ID]a1b2c3d4e[ARGS]{}", NOW),
    },
    "mistral-list": {
        "two calls": calls(f'[TOOL_CALLS] [{CALL[:-1]}, "id": "a1b2c3d4e"}}, {CALL}]', WEATHER, WEATHER),
        "the second cut short": (f"[TOOL_CALLS][{CALL}, {CALL[:12]}", f", {CALL[:12]}", None, [WEATHER]),
    },
    "deepseek": {
        "two calls": (
            f"<think>hm</think>Wait.{CALLS_BEGIN}{f'{CALL_BEGIN}weather{SEP}{ARGUMENTS}{CALL_END}' * 2}{CALLS_END}",
            *("Wait.", "hm", [WEATHER] * 2),
        ),
    },
    "deepseek r1": {
        **_THINKING,
        "a call": calls(
            f"{CALLS_BEGIN}{CALL_BEGIN}function{SEP}weather\n```json\n{ARGUMENTS}\n```{CALL_END}{CALLS_END}"
        ),
        "misspelt": calls(
            f"<｜tool_calls_begin｜>{CALL_BEGIN}function{SEP}weather\n```json\n{ARGUMENTS}\n```{CALL_END}"
        ),
    },
    "dsml": {
        "two calls": (
            f"<think>hm</think>Wait.\n\n{dsml(invoke('weather', zip='é'), invoke('weather', zip='é'))}",
            *("Wait.", "hm", [WEATHER] * 2),
        ),
        "no arguments": calls(dsml(invoke("weather.now")), NOW),
        "types": calls(
            dsml(invoke("weather", days=3, zip="3\n", note=None, more=MORE)),
            ("weather", {"days": 3, "zip": "3\n", "note": None, "more": MORE}),
        ),
        "a tag in a string": calls(
            dsml(invoke("weather", zip="é")).replace("é", "</parameter></"), ("weather", {"zip": "</parameter></"})
        ),
        "in an unclosed thought": (f"<think>hm{dsml(invoke('weather', zip='é'))}", "", "hm", [WEATHER]),
    },
    "dsml4": {"a call": calls(dsml(invoke("weather", zip="é"), block="tool_calls"))},
    "kimi": {
        "two calls": (
            f"<think>hm</think>Wait.{KIMI[0]}{kimi('weather', 0, ARGUMENTS)}{kimi('weather', 11, ARGUMENTS)}{KIMI[4]}",
            *("Wait.", "hm", [WEATHER] * 2),
        ),
        "a dotted name": calls(KIMI[0] + kimi("weather.now", 0, "{}"), NOW),
        "no section": calls(kimi("weather", 0, ARGUMENTS)),
        "in an unclosed thought": (f"<think>hm{KIMI[0]}{kimi('weather', 0, ARGUMENTS)}{KIMI[4]}", "", "hm", [WEATHER]),
    },
    "lfm": {
        "a call": (f"<think>hm</think>Wait.{LFM}", "Wait.", "hm", [WEATHER]),
        "two calls": calls("<|tool_call_start|>[weather.now(), weather(zip='\\u00e9')]<|tool_call_end|>", NOW, WEATHER),
        "nested": calls(
            f"<|tool_call_start|>[weather(more={MORE!r}, hot=false, note='a\nb')]<|tool_call_end|>",
            ("weather", {"more": MORE, "hot": False, "note": "a\nb"}),
        ),
        "a call in a closed thought": (f"<think>{LFM} hm</think>{LFM}", "", f"{LFM} hm", [WEATHER]),
    },
    "granite3": {"two calls": calls(f"<|tool_call|>[{CALL}, {CALL}]", WEATHER, WEATHER)},
    "nemotron": {"a call": (f"<think>hm</think><TOOLCALL>[{CALL}]</TOOLCALL>", "", "hm", [WEATHER])},
    "plain": {
        **_THINKING,
        **_HERMES,
        "xml": calls(XML),
        "python tag": calls(f"<|python_tag|>{LLAMA_CALL}"),
        "function tag": calls(f"<function=weather>{ARGUMENTS}</function>"),
    },
}
# Replies that only a model with no grammar on it can write.
UNHELD = {
    "qwen-json": {
        "an unknown tool": calls('<tool_call>{"name":"f"}</tool_call>', ("f", {})),
        "arguments first": calls(f'<tool_call>{{"arguments": {ARGUMENTS}, "name": "weather"}}</tool_call>'),
        "arguments in a string": calls(TAGGED.replace(ARGUMENTS, '"{\\"zip\\": \\"\\u00e9\\"}"')),
        "a surrogate pair": calls(TAGGED.replace("é", "\\ud83e\\udd89"), ("weather", {"zip": "🦉"})),
        "a call after junk": (f"<tool_call>oops</tool_call>{TAGGED}", "<tool_call>oops</tool_call>", None, [WEATHER]),
    },
    "qwen-xml": {
        "an unknown tool": calls(XML.replace("weather", "f").replace("é", "3"), ("f", {"zip": 3})),
        "on one line": calls(XML.replace("\n", "")),
    },
    "gemma4": {"other quotes": calls("<|tool_call>call:weather{'zip': \"é\"}<tool_call|>")},
    "lfm": {"a tuple": calls(LFM.replace('"é"', "(1, 2,)"), ("weather", {"zip": [1, 2]}))},
}


def own_call(speaker):
    """A reply that calls `weather` in the convention's own form."""
    return next(text for text, _, _, made in HELD[speaker].values() if WEATHER in made)
