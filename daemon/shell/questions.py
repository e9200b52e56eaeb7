"""Turns `ask`'s options and its input into commands."""

import argparse
import json
from collections.abc import Sequence
from typing import Any

from msgspec.structs import asdict, replace

from tokend.daemon.protocol.commands import Generate, JsonObject
from tokend.daemon.protocol.events import Ready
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
        try:
            json.dumps([self.words, self._system, asdict(self._command)], ensure_ascii=False, allow_nan=False).encode()
        except UnicodeEncodeError:
            raise BadRequest("the question or an option is not valid UTF-8; check the terminal's encoding") from None
        except ValueError:  # the client would send it as null, which means absent
            raise BadRequest("--temperature or --schema holds NaN or an infinity; give a finite number") from None

    def messages(self, text: str, earlier: Sequence[JsonObject] = ()) -> list[JsonObject]:
        """The text goes first, so that every question about it shares its cached state."""
        if self._system is not None:
            turns = [message for message in earlier if message.get("role") != "system"]
            earlier = [{"role": "system", "content": self._system}, *turns]
        return [*earlier, {"role": "user", "content": "\n\n".join(filter(None, [text, self.words]))}]

    def command(self, messages: list[JsonObject], ready: Ready) -> Generate:
        """What looks like a call is a part of the answer. An older daemon would refuse to be told so."""
        is_current = "reply_pieces" in ready.features
        return replace(self._command, messages=messages, tool_choice="none" if is_current else "auto")


def _schema(value: str) -> Any:
    try:
        if value.lstrip().startswith("{"):
            return json.loads(value)
        with open(value, "rb") as file:
            return json.load(file)  # which also reads a byte-order mark and UTF-16
    except OSError as error:
        raise BadRequest(f"--schema takes a JSON object or a file; {value}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise BadRequest(f"--schema is not valid JSON: {error}") from None


def _choices(values: list[str]) -> list[str]:
    labels = values if len(values) > 1 else [label.strip() for label in values[0].split(",")]
    if not all(labels):
        raise BadRequest("--choices has an empty label; write them as in --choices yes,no")
    return labels
