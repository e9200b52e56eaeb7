"""Writes a GBNF grammar in Lark, with a rule or a terminal for each node that has children."""

import json

from tokend.daemon.decoding.constraints.expressions import Characters, Choice, Expression, Repeat, regex_class
from tokend.daemon.decoding.constraints.gbnf.lexemes import parser_rules, reachable
from tokend.daemon.decoding.constraints.gbnf.syntax import Text, Token, children, parse
from tokend.models.text.tokenizer import Tokenizer


def gbnf_to_lark(text: str, tokenizer: Tokenizer) -> str:
    root = parse(text)
    rules = parser_rules(root)
    rule_names = {node: f"r{index}" for index, node in enumerate(reachable(root, rules)) if node in rules}
    terminals: list[Expression] = []
    terminal_names: dict[Expression, str] = {}

    def lexeme(node: Expression) -> str:
        match node:
            case Text():
                return json.dumps(node.text, ensure_ascii=False).replace("\x7f", "\\u007f")
            case Characters():
                return f"/{regex_class(node.bits)}/"
            case Token():
                return _token_ranges(node.spelling, tokenizer)
        if node not in terminal_names:
            terminal_names[node] = f"T{len(terminals)}"
            terminals.append(node)
        return terminal_names[node]

    def line(name: str, body: Expression, symbols: list[str]) -> str:
        quantifier = body.quantifier if isinstance(body, Repeat) else ""
        return f"{name}: {(' | ' if isinstance(body, Choice) else ' ').join(symbols)}{quantifier}"

    lines = [f"start: {rule_names.get(root) or lexeme(root)}"]
    for node, name in rule_names.items():
        lines.append(line(name, rules[node], [rule_names.get(item) or lexeme(item) for item in children(rules[node])]))
    for node in terminals:  # which grows on the way
        lines.append(line(terminal_names[node], node, [lexeme(item) for item in children(node)]))
    return "\n".join(lines)


def _token_ranges(spelling: str, tokenizer: Tokenizer) -> str:
    name = spelling.removeprefix("!")
    if name.startswith("<["):
        ranges = [(int(part.split("-")[0]), int(part.split("-")[-1])) for part in name[2:-2].split(",")]
        if not all(first <= last < tokenizer.size for first, last in ranges):
            raise ValueError(f"{spelling} must have ids below {tokenizer.size}, with each range in rising order")
    elif len(tokens := tokenizer.encode(name, special=True, continuation=True)) == 1:
        ranges = [(tokens[0], tokens[0])]
    else:
        raise ValueError(f'{name} is not one token of this model; for that text, write "{name}"')
    if name == spelling:
        return f"<[{','.join(f'{first}-{last}' for first, last in ranges)}]>"
    # The id just past the vocabulary is the end token that llguidance is given.
    ranges += [(token, token) for token in (*tokenizer.end_tokens, tokenizer.size)]
    return f"<[^{','.join(f'{first}-{last}' for first, last in ranges)}]>"
