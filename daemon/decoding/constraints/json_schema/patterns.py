"""Writes conditions on a string as patterns that llguidance takes: without look-ahead or negation."""

import json
from collections.abc import Iterable
from contextlib import suppress
from functools import cache

import regex  # type: ignore[import-untyped]
from llguidance import LLMatcher

from tokend.daemon.decoding.constraints.expressions import (
    Characters,
    Choice,
    Expression,
    Repeat,
    Series,
    escaped,
    regex_class,
)
from tokend.daemon.decoding.constraints.json_schema.automata import Automaton, TooLarge
from tokend.daemon.decoding.constraints.json_schema.document import Unenforceable
from tokend.daemon.decoding.constraints.json_schema.pattern_syntax import Anchor, Lookahead, UnknownSyntax, parse

Condition = tuple[str, bool]  # a pattern, and whether it must be found in the string or must not


def one_of(texts: Iterable[str]) -> str:
    return f"^(?:{'|'.join(map(escaped, texts))})$"


@cache
def verdicts(pattern: str, text: str) -> set[bool]:
    r"""Whether the pattern is found in the text. Both answers, where that depends on how `\w` and the like are read."""
    try:
        return {bool(regex.search(pattern, text, flags)) for flags in (regex.ASCII * ("\\p" not in pattern), 0)}
    except regex.error as error:
        raise ValueError(f"the pattern {pattern[:100]} is not a regular expression: {error}") from None


@cache
def plain_patterns(condition: Condition) -> list[str]:
    """Patterns that must all be found. Look-aheads at the start get one each, which keeps their automata small."""
    pattern, wanted = condition
    try:
        match parse(pattern, True).items:
            case [Series([Anchor(at_start=True) as start, Lookahead(), *_] as items)] if wanted:
                parts, rest = [], items[1:]
                while rest and isinstance(ahead := rest[0], Lookahead):
                    parts.append([ahead.item if ahead.wanted else ahead])
                    del rest[0]
                return [_plain(Choice([Series([start, *part])])) for part in (*parts, rest)]
    except (UnknownSyntax, TooLarge):
        pass  # `joint_pattern` says why, unless it finds another way
    return [joint_pattern((condition,))]


def joint_pattern(conditions: tuple[Condition, ...]) -> str:
    """One pattern for all the conditions."""
    if isinstance(result := _joint_pattern_or_fault(conditions), Unenforceable):
        raise result.with_traceback(None)
    return result


@cache
def _joint_pattern_or_fault(conditions: tuple[Condition, ...]) -> str | Unenforceable:
    """The fault is returned so that it is cached too: finding it is the slowest case."""
    alone = len(conditions) == 1 and conditions[0][1]
    named = " with ".join(pattern[:100] for pattern, _ in conditions)
    try:
        trees = [(parse(pattern, wanted), wanted) for pattern, wanted in conditions]
        return _plain(trees[0][0]) if alone else Automaton(trees).regex()
    except UnknownSyntax:
        if alone and not fault_in({"type": "string", "pattern": conditions[0][0]}):
            return conditions[0][0]  # Rust's own syntax, such as (?i)
        for pattern, _ in conditions:
            verdicts(pattern, "")
        return Unenforceable(f"write the pattern {named} without look-behind, back-references, flags or \\b")
    except TooLarge:
        return Unenforceable(f"the pattern {named} is too intricate; remove its look-aheads or counts")


@cache
def may_overlap(one: str, other: str) -> bool:
    try:
        return not Automaton([(parse(one, False), True), (parse(other, False), True)]).empty
    except (UnknownSyntax, TooLarge):
        return True


def fault_in(schema: object) -> str:
    """What llguidance has against a schema, if anything."""
    return LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(json.dumps(schema)))


def _plain(tree: Choice) -> str:
    """The pattern as it stands, unless it has a look-ahead, or an anchor in a place where llguidance takes none."""
    with suppress(UnknownSyntax):
        written = "|".join(map(_written, tree.items))
        if not fault_in({"type": ["string", "null"], "pattern": written}):
            return written
    return Automaton([(tree, True)]).regex()


def _written(node: Expression) -> str:
    match node:
        case Characters():
            return regex_class(node.bits)
        case Series():
            return "".join(map(_written, node.items))
        case Choice():
            return f"(?:{'|'.join(map(_written, node.items))})"
        case Repeat():
            return _written(node.item) + node.quantifier
        case Anchor():
            return "^" if node.at_start else "$"
    raise UnknownSyntax
