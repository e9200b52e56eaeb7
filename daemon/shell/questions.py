"""Turns `ask`'s options and its input into commands, and their answers back into words."""

import argparse
import json
from collections.abc import Sequence

import msgspec

from tokend.daemon.protocol.commands import Generate, JsonObject
from tokend.daemon.protocol.events import Done
from tokend.kernels.errors import BadRequest


class Question:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.words = " ".join(arguments.question)
        self._system: str | None = arguments.system
        self._command = Generate(
            max_tokens=arguments.max_tokens,
            temperature=arguments.temperature or 0.0,
            seed=arguments.seed,
            json_schema=None if arguments.schema is None else _schema(arguments.schema),
            choices=None if arguments.choices is None else _choices(arguments.choices),
            template_args={"enable_thinking": False},  # templates that have no such switch ignore it
            priority="background" if arguments.lines else "normal",
        )
        try:  # now, so that a bad option is reported once and loads no model
            msgspec.json.encode([self.words, self._system])
            msgspec.json.decode(msgspec.json.encode(self._command), type=Generate)
        except UnicodeEncodeError:
            raise BadRequest("the question or an option is not valid UTF-8; check the terminal's encoding") from None
        except msgspec.ValidationError as error:
            problem, _, field = str(error).partition(" - at `$.")
            raise BadRequest(f"--{field.rstrip('`').replace('_', '-')}: {problem}") from None

    def messages(self, text: str, earlier: Sequence[JsonObject] = ()) -> list[JsonObject]:
        """The text goes first, so that every question about it shares its cached state."""
        if self._system is not None:
            turns = [message for message in earlier if message.get("role") != "system"]
            earlier = [{"role": "system", "content": self._system}, *turns]
        return [*earlier, {"role": "user", "content": "\n\n".join(filter(None, [text, self.words]))}]

    def command(self, messages: list[JsonObject]) -> Generate:
        return msgspec.structs.replace(self._command, messages=messages)


def answer_in(done: Done) -> str:
    """Without any reasoning that led to it."""
    return (done.text if done.content is None else done.content) or ""


def shortfall(done: Done) -> str | None:
    """What to tell the user if the answer is not whole."""
    match done.finish:
        case "eos" | "stop":
            return None
        case "length":
            return f"the answer was cut short at {len(done.tokens or ())} tokens; raise --max-tokens"
        case "context":
            return "the answer was cut short because the model's context is full; send less text"
        case finish:
            return f"the answer was cut short: {finish}"


def _schema(value: str) -> JsonObject | bool:
    try:
        if value.lstrip().startswith("{"):
            schema = json.loads(value)
        else:
            with open(value, "rb") as file:
                schema = json.load(file)  # which also reads a byte-order mark and UTF-16
    except OSError as error:
        raise BadRequest(f"--schema takes a JSON object or a file; {value}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise BadRequest(f"--schema is not valid JSON: {error}") from None
    if not isinstance(schema, dict | bool):
        raise BadRequest("--schema must be a JSON object")
    return schema


def _choices(values: list[str]) -> list[str]:
    labels = values if len(values) > 1 else [label.strip() for label in values[0].split(",")]
    if not all(labels):
        raise BadRequest("--choices has an empty label; write them as in --choices yes,no")
    return labels
