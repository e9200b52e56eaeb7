"""Writes each kind of constraint as an llguidance grammar."""

import json
import re
from collections.abc import Sequence
from typing import Any

from llguidance import LLMatcher, regex_to_lark

from tokend.daemon.decoding.constraints.expressions import escaped
from tokend.daemon.decoding.constraints.gbnf.lark import gbnf_to_lark
from tokend.daemon.decoding.constraints.schemas import prepare_schema
from tokend.models.text.tokenizer import Tokenizer

_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)


def grammar_for(field: str, value: Any, tokenizer: Tokenizer) -> str:
    """From one of the fields that hold a command's constraint."""
    match field:
        case "json_schema":
            return LLMatcher.grammar_from_json_schema(json.dumps(prepare_schema(value)))
        case "regex":
            return LLMatcher.grammar_from_regex(regex_to_lark(value, use_ascii="dw"))
        case "grammar":
            return LLMatcher.grammar_from_lark(gbnf_to_lark(value, tokenizer) if _GBNF_RULE.search(value) else value)
    return _from_choices(value)


def _from_choices(choices: Sequence[str]) -> str:
    """One regular expression, because a rule can have far fewer alternatives."""
    if not choices:
        raise ValueError("there is nothing to choose from")
    return LLMatcher.grammar_from_regex(f"(?:{'|'.join(map(escaped, choices))})")
