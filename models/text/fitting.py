"""Finds a form of a conversation that a template takes whole. It runs in the template's worker.

Templates drop what they did not foresee as often as they refuse it. So each form is tried on a probe: the same
conversation, with a marker in place of each text and call, and of the first tool's name. A marker that is not in the
rendering is something that the model would never see. Images stay in the probe, and the template's markers for them are
counted.
"""

import re
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any, NamedTuple

from tokend.models.text.history import (
    IMAGE_MARK,
    IMAGE_PART,
    REWRITES,
    Message,
    Rewrite,
    as_parts,
    image_marks,
    names_in_ids,
    plain_turns,
    rename_roles,
    results_in_order,
)

Tools = list[dict[str, Any]] | None
Render = Callable[[list[Message], Tools], str]

_TOOLS_MARKER = "zqxtoolsxqz"
_MARKER = re.compile(rf"{_TOOLS_MARKER}|zqx\d+c\d+xqz")  # with the places of a message and of a call in it
_IMAGES = "images"  # counts as a lost marker
_CLOSING_TAG = "</think>"
_NAMES_CALLS_BY_ID = "<|tool_call_argument_begin|>"  # in Kimi's templates
_NEAREST_ROLES = {"developer": "system", "ipython": "tool"}


class Refusal(Exception):
    """The template's own words, or an error that it ran into on these messages."""


class Fitted(NamedTuple):
    messages: list[Message]
    tools: Tools
    omitted: list[str]  # the fields that the template leaves out even so
    images: list[int]  # their numbers, in the order of `messages`
    all_in_parts: bool

    def shown(self, messages: list[Message]) -> list[Message]:
        """As the template gets them. They are this form's, or differ from those only in text."""
        return _shown(messages, self.all_in_parts)


class _Form(NamedTuple):
    rewrites: tuple[Rewrite, ...] = ()
    completes_tools: bool = False

    def apply(self, messages: list[Message], tools: Tools) -> tuple[list[Message], Tools]:
        for rewrite in self.rewrites:
            messages = rewrite(messages)
        return messages, list(map(_completed, tools)) if tools and self.completes_tools else tools

    def next_forms(self) -> Iterator["_Form"]:
        yield self._replace(completes_tools=True)
        yield from (self._replace(rewrites=(*self.rewrites, each)) for each in REWRITES if each not in self.rewrites)

    def shorter_forms(self) -> Iterator["_Form"]:
        for dropped in reversed(self.rewrites):
            yield self._replace(rewrites=tuple(each for each in self.rewrites if each is not dropped))


class _Trial(NamedTuple):
    form: _Form
    refusal: str | None
    lost: set[str]  # markers

    def improves_on(self, other: "_Trial") -> bool:
        """Another refusal counts, since it shows that the first was overcome."""
        if other.refusal is not None:
            return self.refusal != other.refusal
        return self.refusal is None and len(self.lost) < len(other.lost)


def fit(source: str, render: Render, messages: list[Message], tools: Tools, image_marker: str = "") -> Fitted:
    """Rewrites nothing if the template shows everything, or if no other form does better.

    The messages' images are marked, as `mark_images` does it.
    """
    # Many templates print any role's name, which the model has then never seen.
    messages = rename_roles(messages, {role: nearest for role, nearest in _NEAREST_ROLES.items() if role not in source})
    messages = results_in_order(messages)  # most templates show no ids, so only its place ties a result to its call
    probe = [_marked(message, index) for index, message in enumerate(messages)]
    if _NAMES_CALLS_BY_ID in source:
        messages, probe = names_in_ids(messages), names_in_ids(probe)
    probe_tools = tools and [_marked_tool(tools[0]), *tools[1:]]
    markers = {call["function"]["name"] for message in probe for call in message.get("tool_calls", ())}
    markers.update(*(_MARKER.findall(message["content"]) for message in probe if "tool_calls" not in message))
    markers.update([_TOOLS_MARKER] if tools else [])

    num_images = len(_image_numbers(messages))
    all_in_parts = IMAGE_PART["type"] in source and _takes_only_parts(render)

    def shape(form: _Form) -> tuple[list[Message], Tools]:
        rewritten, listed = form.apply(probe, probe_tools)
        return _shown(rewritten, all_in_parts), listed

    def attempt(form: _Form) -> _Trial:
        try:
            text = render(*shape(form))
        except Refusal as refusal:
            return _Trial(form, str(refusal), markers)
        lost = markers.difference(_MARKER.findall(text))
        return _Trial(form, None, lost | {_IMAGES} if num_images and text.count(image_marker) != num_images else lost)

    first = best = attempt(_Form())
    while best.refusal is not None or best.lost:
        current = shape(best.form)
        trials = (attempt(form) for form in best.form.next_forms() if shape(form) != current)
        if better := next((trial for trial in trials if trial.improves_on(best)), None):
            best = better
            continue
        # Two faults with one symptom are not overcome one at a time.
        plain = attempt(_Form((plain_turns,), completes_tools=True))
        best = min((first, best, plain), key=lambda trial: (trial.refusal is not None, len(trial.lost)))
        break
    # A step that only traded one refusal for another is undone, and then so is any that was taken to get past it.
    while best.refusal is None and len(best.form.rewrites) > 1:
        trials = (attempt(form) for form in best.form.shorter_forms())
        if not (simpler := next((each for each in trials if each.refusal is None and each.lost <= best.lost), None)):
            break
        best = simpler
    lost = set() if best.refusal is not None else best.lost
    # Thinking models' templates take all before a closing tag for reasoning, and drop it in any form.
    if tagged := [index for index, message in enumerate(messages) if _mentions_closing_tag(message)]:
        for index in tagged:
            probe[index] = probe[index] | {"content": probe[index]["content"] + _CLOSING_TAG}
        lost |= trial.lost if (trial := attempt(best.form)).refusal is None else set()
    messages, tools = best.form.apply(messages, tools)
    omitted = sorted(set(map(_field, lost - {_IMAGES})))
    return Fitted(messages, tools, omitted, _image_numbers(messages), all_in_parts)


def _takes_only_parts(render: Render) -> bool:
    """Some templates of models that see, such as SmolVLM's first, show nothing of a content that is a string."""

    def shows(message: Message) -> bool:
        try:
            return bool(_MARKER.search(render([message], None)))
        except Refusal:
            return False

    question = _marked({"role": "user", "content": "?"}, 0)
    return not shows(question) and shows(as_parts(question))


def _shown(messages: list[Message], all_in_parts: bool) -> list[Message]:
    return [as_parts(message) if all_in_parts or image_marks(message) else message for message in messages]


def _image_numbers(messages: list[Message]) -> list[int]:
    return [int(number) for message in messages for number in IMAGE_MARK.findall(message["content"] or "")]


def _mentions_closing_tag(message: Message) -> bool:
    """Whether an answer speaks of the tag. In a raw reply, it has an opening tag or a line of its own."""
    before = message["content"].rpartition(_CLOSING_TAG)[0]
    raw = not before.strip() or before.endswith("\n") or before.lstrip().startswith("<think>")
    return message["role"] == "assistant" and "tool_calls" not in message and not raw


def _marked(message: Message, index: int) -> Message:
    """Words beside a call get no marker: templates treat them as reasoning, which they drop on purpose."""
    if "tool_calls" not in message:
        return message | {"content": message["content"] and f"zqx{index}c0xqz{image_marks(message)}"}
    markers = (f"zqx{index}c{place}xqz" for place in count())
    calls = [
        call | {"function": call["function"] | {"name": marker, "arguments": {"value": marker}}}
        for call, marker in zip(message["tool_calls"], markers, strict=False)
    ]
    return message | {"tool_calls": calls}


def _marked_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """Its function may be given bare."""
    marked = {"name": _TOOLS_MARKER}
    return tool | ({"function": tool["function"] | marked} if "function" in tool else marked)


def _completed(tool: dict[str, Any]) -> dict[str, Any]:
    """With the fields that OpenAI's API makes optional, and some templates do not."""
    function = {key: value for key, value in tool.get("function", tool).items() if value is not None and key != "type"}
    function.setdefault("description", "")
    match parameters := function.setdefault("parameters", {"type": "object", "properties": {}}):
        case {"properties": dict(properties)} if all(isinstance(each, dict) for each in properties.values()):
            described = {name: each | {"description": each.get("description", "")} for name, each in properties.items()}
            function["parameters"] = parameters | {"properties": described}
    return {"type": "function", "function": function}


def _field(marker: str) -> str:
    return "tools" if marker == _TOOLS_MARKER else f"messages[{marker[3:].partition('c')[0]}]"
