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

from tokend.models.sandbox.fork_server import limit_memory, limit_time, serve

_MIB = 1 << 20
# Each limit is a fixed part, and a part for each byte of the request.
_CPU_SECONDS = 2.0, 1 / _MIB
_MEMORY_BYTES = 512 * _MIB, 64
_OUTPUT_CHARS = 4 * _MIB, 16

_masks: dict[str, str] = {}  # the current request's stand-ins, by the character that each hides


class Refusal(Exception):
    pass


class GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("render_body"), [], [], body, lineno=line)

    def render_body(self, caller: Macro) -> str:
        return caller()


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
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, "jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = to_json
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)
    return environment.from_string(source)


def answer(message: bytes) -> dict[str, str]:
    global _masks

    def allowed(limit: tuple[float, float]) -> float:
        return limit[0] + limit[1] * len(message)

    limit_time(allowed(_CPU_SECONDS))
    limit_memory(int(allowed(_MEMORY_BYTES)))
    request = json.loads(message)
    _masks = request["masks"]
    try:
        text = compile_template(request["source"]).render(request["variables"])
    except Refusal as error:
        return {"refusal": str(error)[:1000]}
    except TemplateSyntaxError as error:
        return {"fault": f"line {error.lineno}: {error.message}"}
    except (SecurityError, MemoryError, RecursionError, OverflowError) as error:
        return {"fault": f"{type(error).__name__} {error}"[:1000].strip()}
    except Exception as error:  # most often a message of a shape that its author did not foresee
        return {"refusal": f"{type(error).__name__}: {error}"[:1000]}
    if len(text) > allowed(_OUTPUT_CHARS):
        return {"fault": f"it wrote {len(text)} characters"}
    return {"text": text}


def handle(message: bytes) -> bytes:
    return json.dumps(answer(message), ensure_ascii=False).encode(errors="replace")


if __name__ == "__main__":
    serve(lambda _: handle)
