"""Writes each kind of constraint as an llguidance grammar."""

import json
import re
from collections.abc import Sequence
from typing import Any

from llguidance import LLMatcher, regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from tokend.daemon.decoding.constraints.schemas import prepare_schema

_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)
_GBNF_WORD = re.compile(r'#[^\r\n]*|"(?:\\.|[^"\\])*"?|\[(?:\\.|[^\]\\])*\]?|[\w-]+|\.', re.DOTALL)
_GBNF_CHARACTER = re.compile(r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)|.", re.DOTALL)
_GBNF_ESCAPES = {"\\n": "\n", "\\r": "\r", "\\t": "\t", **{"\\" + character: character for character in '"\\[]-'}}


def grammar_for(field: str, value: Any) -> str:
    """From one of the fields that hold a command's constraint."""
    match field:
        case "json_schema":
            return LLMatcher.grammar_from_json_schema(json.dumps(prepare_schema(value)))
        case "regex":
            return LLMatcher.grammar_from_regex(regex_to_lark(value, use_ascii="dw"))
        case "grammar":
            return LLMatcher.grammar_from_lark(_from_gbnf(value) if _GBNF_RULE.search(value) else value)
    return _from_choices(value)


def _from_choices(choices: Sequence[str]) -> str:
    """One regular expression, because a rule can have far fewer alternatives."""
    if not choices:
        raise ValueError("there is nothing to choose from")
    escaped = ("".join(c if c.isalnum() else f"\\x{{{ord(c):x}}}" for c in choice) for choice in choices)
    return LLMatcher.grammar_from_regex(f"(?:{'|'.join(escaped)})")


def _from_gbnf(text: str) -> str:
    """llguidance's converter, after rewriting what it would read otherwise than GBNF means it.

    It makes each rule without recursion a lexeme, but for the root, and lexemes match greedily. Under a new root, a
    grammar without recursion is a single lexeme, and so is matched exactly.
    """
    rewritten = _GBNF_WORD.sub(lambda word: _rewrite_gbnf_word(word[0]), text)
    return gbnf_to_lark(f"{rewritten}\nroot ::= rule-root\n")


def _rewrite_gbnf_word(word: str) -> str:
    if word == ".":
        return "[\\x00-\U0010ffff]"  # a line ending too
    if word[0] in '"[':
        return word[0] + _GBNF_CHARACTER.sub(lambda character: _plain_character(character[0]), word[1:-1]) + word[-1]
    return word if word[0] == "#" or word.isdigit() else f"rule-{word}"  # which frees `root`, and Lark's `start`


def _plain_character(spelling: str) -> str:
    """The converter mangles \\u escapes, and leaves punctuation to be read as a regular expression's."""
    if spelling in "^-":
        return spelling
    if len(spelling) > 2:
        character = chr(int(spelling[2:], 16))
    elif len(character := _GBNF_ESCAPES.get(spelling, spelling)) > 1:
        raise ValueError(f"{spelling} is not an escape sequence")
    return f"\\x{ord(character):02x}" if character.isascii() and not character.isalnum() else character
