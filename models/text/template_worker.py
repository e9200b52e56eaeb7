"""The process that runs a chat template, as transformers would: a JSON request in, and a JSON answer out.

Templates come from strangers' files. Jinja's sandbox limits what they can reach, but not their time or memory, so
the operating system limits those.
"""

import json
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateSyntaxError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from tokend.models.sandbox.fork_server import limit_memory, limit_time, serve
from tokend.models.text.fitting import Refusal, Tools, fit
from tokend.models.text.history import REASONING_FIELDS, Message, mark_images

_OUTPUT_CHARS = 4 << 20  # and 16 for each byte of the request
_FAULTS = SecurityError, MemoryError, RecursionError, OverflowError  # the template's doing, whatever the messages
_CONTINUE_HERE = "zqxcontinuexqz "

_masks: dict[str, str] = {}  # the current request's stand-ins, by the character that each hides


class GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("render_body"), [], [], body, lineno=line)

    def render_body(self, caller: Macro) -> str:
        return caller()


class OwnList(list[object]):
    """A list that the template began as `[]`, which therefore does not outlive one rendering."""


class MakeOwnLists(NodeTransformer):
    def visit_List(self, node: nodes.List) -> nodes.Node:
        if node.items:
            return self.generic_visit(node)
        return nodes.Call(nodes.EnvironmentAttribute("own_list"), [], [], None, None, lineno=node.lineno)


class Sandbox(ImmutableSandboxedEnvironment):
    """Unlike transformers', it lets a template change its own lists: those in files of Kimi K2 keep a queue of ids."""

    own_list = OwnList

    def is_safe_attribute(self, obj: object, attr: str, value: object) -> bool:
        is_own_change = isinstance(obj, OwnList) and attr in ("append", "extend", "insert", "pop")
        return is_own_change or super().is_safe_attribute(obj, attr, value)


def raise_exception(message: object) -> NoReturn:
    raise Refusal(message)


def to_json(
    value: object, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which is not what models were trained on."""
    text = json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    for mask in _masks.values() if ensure_ascii else ():
        text = text.replace(json.dumps(mask).strip('"'), mask)
    return text


@cache
def compile_template(source: str) -> Template:
    environment = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, "jinja2.ext.loopcontrols"])
    environment.filters["tojson"] = to_json
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)
    return environment.from_string(MakeOwnLists().visit(environment.parse(source)).set_environment(environment))


def render(source: str, variables: dict[str, Any], image_marker: str = "") -> tuple[str, list[str], list[int]]:
    """The prompt, the fields that it leaves out, and the images' numbers in the order in which it was given them."""
    template = compile_template(source)

    def run(messages: list[Message], tools: Tools) -> str:
        try:
            return template.render(variables | {"messages": messages, "tools": tools})
        except (Refusal, *_FAULTS):
            raise
        except Exception as error:  # most often a message of a shape that its author did not foresee
            raise Refusal(f"{type(error).__name__}: {error}") from None

    fitted = fit(source, run, mark_images(variables["messages"]), variables["tools"], image_marker)
    messages, tools = fitted.messages, fitted.tools
    if not (field := variables.get("continue_final_message")):
        return run(fitted.shown(messages), tools), fitted.omitted, fitted.images
    # The prompt is cut where a tag at the end of the last message comes out.
    last, fields = messages[-1], REASONING_FIELDS if field in REASONING_FIELDS else ["content"]
    tagged = last | {name: (last[name] or "") + _CONTINUE_HERE for name in fields if name in last}
    text, tag, rest = run(fitted.shown([*messages[:-1], tagged]), tools).rpartition(_CONTINUE_HERE.rstrip())
    if not tag:
        raise Refusal(
            "it does not show the end of the last message, so `continue_final_message` cannot go on from there"
        )
    # Where the template trims, the prompt does too.
    return text if rest.startswith(" ") else text.rstrip(), fitted.omitted, fitted.images


def answer(message: bytes) -> dict[str, object]:
    global _masks
    limit_time(len(message))
    limit_memory(64 * len(message))
    request = json.loads(message)
    _masks = request["masks"]
    try:
        text, omitted, images = render(request["source"], request["variables"], request["image_marker"])
    except Refusal as error:
        return {"refusal": str(error)[:1000]}
    except TemplateSyntaxError as error:
        return {"fault": f"line {error.lineno}: {error.message}"}
    except _FAULTS as error:
        return {"fault": f"{type(error).__name__} {error}"[:1000].strip()}
    if len(text) > _OUTPUT_CHARS + 16 * len(message):
        return {"fault": f"it wrote {len(text)} characters"}
    return {"text": text, "omitted": omitted, "images": images}


def handle(message: bytes) -> bytes:
    return json.dumps(answer(message), ensure_ascii=False).encode(errors="replace")


if __name__ == "__main__":
    serve(lambda _: handle)
