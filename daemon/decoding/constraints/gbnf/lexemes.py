"""Decides which parts of a grammar llguidance's lexer may match, and which are left to its parser.

GBNF has no lexer. llguidance has one that makes masks fast, but it is greedy and never backs up: it goes on while any
lexeme can take the next byte. That loses a parse just when one lexeme could end, and another (or the same one) could go
on with a character that may also follow the first. So lexemes start as large as they can be, and one that goes on in
such a place is split, until none does. Single characters never do.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import reduce
from itertools import groupby
from operator import or_

from tokend.daemon.decoding.constraints.expressions import (
    Characters,
    Choice,
    Expression,
    Repeat,
    Series,
    disjoint_parts,
)
from tokend.daemon.decoding.constraints.gbnf.syntax import Reference, Text, Token, children

MAX_STEPS = 1_000_000  # of the search for such places, after which every lexeme is split into characters

# The search takes all characters beyond ASCII for one, as they may share their first bytes.
_BEYOND_ASCII = 1 << 128

Rules = dict[Expression, Expression]  # the nodes left to the parser, each with a body whose children are its symbols


class _TooLong(Exception):
    pass


def parser_rules(root: Expression) -> Rules:
    """Every child of a body here that is not itself a key is a lexeme or a token."""
    irregular = _irregular(root)
    rules: Rules = {node: _with_runs_joined(node, irregular) for node in irregular if not isinstance(node, Token)}
    lexer = _Lexer()
    try:
        while rules and (greedy := lexer.greedy_lexemes(root, rules)):
            rules |= {lexeme: _split(lexeme) for lexeme in greedy}
    except (_TooLong, RecursionError):
        for node in reachable(root, rules):
            if node not in rules and not _is_atom(node):
                rules[node] = _split(node)
    return rules


def reachable(root: Expression, rules: Rules, into_lexemes: bool = False) -> Iterator[Expression]:
    """Each node once. A node's rule is looked up only after the node has been yielded."""
    found, seen = [root], {root}
    for node in found:
        yield node
        if into_lexemes or node in rules:
            for child in children(rules.get(node, node)):
                if child not in seen:
                    seen.add(child)
                    found.append(child)


def _irregular(root: Expression) -> dict[Expression, None]:
    """The nodes that lead to recursion or to a token, and so cannot be in a lexeme."""
    waiting = {node: len(children(node)) for node in reachable(root, {}, into_lexemes=True)}
    parents = defaultdict(list)
    for node in waiting:
        for child in children(node):
            parents[child].append(node)
    regular = [node for node, count in waiting.items() if not count and not isinstance(node, Token)]
    for node in regular:
        del waiting[node]
        for parent in parents[node]:
            waiting[parent] -= 1
            if not waiting[parent]:
                regular.append(parent)
    return dict.fromkeys(waiting)


def _with_runs_joined(node: Expression, irregular: dict[Expression, None]) -> Expression:
    if not isinstance(node, Series | Choice):
        return node
    items = sorted(node.items, key=irregular.__contains__) if isinstance(node, Choice) else node.items
    joined: list[Expression] = []
    for apart, group in groupby(items, irregular.__contains__):
        run = list(group)
        joined += run if apart or len(run) == 1 else [type(node)(run)]
    return type(node)(joined)


def _is_atom(node: Expression) -> bool:
    return isinstance(node, Characters | Token) or (isinstance(node, Text) and len(node.text) < 2)


def _split(lexeme: Expression) -> Expression:
    if isinstance(lexeme, Text):
        return Series([Text(character) for character in lexeme.text])
    if not isinstance(lexeme, Choice):
        return lexeme
    # Words are grouped by their first character, since the parser follows only so many alternatives at once.
    words = sorted({item.text for item in lexeme.items if isinstance(item, Text)})
    options = [item for item in lexeme.items if not isinstance(item, Text)]
    for first, group in groupby(words, lambda word: word[:1]):
        rests = [word[1:] for word in group]
        options.append(Series([Text(first), Choice([*map(Text, rests)])]) if rests[1:] else Text(first + rests[0]))
    return Choice(options)


class _Lexer:
    """Runs the lexer on all texts at once, as an automaton that allows somewhat more than the lexemes do.

    It ignores the counts of repeats, and how deeply rules nest. That can only make it split more than it must.
    """

    def __init__(self) -> None:
        # Of each state: the characters that it takes (None if it moves without one), where to, and whose it is.
        self._takes: list[int | None] = []
        self._targets: list[list[int]] = []
        self._owners: list[Expression] = []
        self._starts: dict[Expression, frozenset[int]] = {}
        self._steps = 0

    def greedy_lexemes(self, root: Expression, rules: Rules) -> list[Expression]:
        nodes = list(reachable(root, rules))
        for node in nodes:
            if node not in rules and node not in self._starts:
                self._starts[node] = self._closure([self._build(node, self._state(0, [], node), node)])
        first, following = self._neighbours(nodes, rules)
        next_characters = {
            node: reduce(or_, (self._takes[state] or 0 for state in states), 0) for node, states in following.items()
        }
        greedy, found, seen = set(), [first], {first}
        for states in found:
            by_characters, ended = defaultdict(list), []
            for state in states:
                if self._targets[state]:
                    by_characters[self._takes[state] or 0].append(state)
                else:
                    ended.append(self._owners[state])
            successors = [frozenset().union(*(following[lexeme] for lexeme in ended))]
            self._count(len(states) + len(successors[0]) + len(by_characters) ** 2 // 4)
            if ended:
                contested = reduce(or_, (next_characters[lexeme] for lexeme in ended))
                greedy |= {self._owners[s] for bits, group in by_characters.items() if bits & contested for s in group}
            for part in disjoint_parts(by_characters, reduce(or_, by_characters, 0)):
                moved = [self._targets[s][0] for bits, group in by_characters.items() if bits & part for s in group]
                successors.append(self._closure(moved))
            for successor in successors:
                if successor not in seen:
                    seen.add(successor)
                    found.append(successor)
        return [node for node in nodes if node in greedy]

    def _neighbours(
        self, nodes: list[Expression], rules: Rules
    ) -> tuple[frozenset[int], dict[Expression, frozenset[int]]]:
        """The FIRST set of the root and the FOLLOW set of each lexeme, as the states in which their lexemes begin."""
        first = {node: frozenset[int]() for node in nodes}
        follow, empty = dict(first), set()
        for node in nodes:
            if node not in rules:
                first[node] = frozenset(state for state in self._starts[node] if self._targets[state])
                empty |= {node} if first[node] != self._starts[node] else set()
        bodies = [(node, rules[node], children(rules[node])) for node in nodes if node in rules]

        def grow(sets: dict[Expression, frozenset[int]], node: Expression, more: frozenset[int]) -> bool:
            self._count(1 + len(more) // 16)
            if more <= sets[node]:
                return False
            sets[node] |= more
            return True

        changed = True
        while changed:
            changed = False
            for node, body, items in reversed(bodies):
                for item in items:
                    changed |= grow(first, node, first[item])
                    if isinstance(body, Series) and item not in empty:
                        break
                vanishes = (all if isinstance(body, Series) else any)(item in empty for item in items)
                if node not in empty and (vanishes or (isinstance(body, Repeat) and not body.least)):
                    empty.add(node)
                    changed = True
        changed = True
        while changed:
            changed = False
            for node, body, items in bodies:
                after = follow[node] | first[node] if isinstance(body, Repeat) and body.most != 1 else follow[node]
                for item in reversed(items):
                    changed |= grow(follow, item, after)
                    if isinstance(body, Series):
                        after = first[item] | after if item in empty else first[item]
        return first[nodes[0]], {node: follow[node] for node in nodes if node not in rules}

    def _build(self, node: Expression, after: int, owner: Expression) -> int:
        """The state that matches `node` and then goes to the state `after`."""
        match node:
            case Text():
                for character in reversed(node.text):
                    after = self._state(1 << min(ord(character), 128), [after], owner)
                return after
            case Characters():
                return self._state(node.bits % _BEYOND_ASCII | _BEYOND_ASCII * bool(node.bits >> 128), [after], owner)
            case Series():
                for item in reversed(node.items):
                    after = self._build(item, after, owner)
                return after
            case Choice():
                return self._state(None, [self._build(item, after, owner) for item in node.items], owner)
            case Repeat():
                again = self._state(None, [after], owner)
                start = self._build(node.item, again, owner)
                self._targets[again] += [start] * (node.most != 1)
                return start if node.least else self._state(None, [start, after], owner)
            case Reference():
                return self._build(node.body, after, owner)
        return self._state(_BEYOND_ASCII << 1, [after], owner)  # a token, which is unlike any character

    def _state(self, takes: int | None, targets: list[int], owner: Expression) -> int:
        self._count(1)
        self._takes.append(takes)
        self._targets.append(targets)
        self._owners.append(owner)
        return len(self._takes) - 1

    def _closure(self, states: list[int]) -> frozenset[int]:
        seen = set(states)
        for state in states:
            if self._takes[state] is None:
                states += [target for target in self._targets[state] if target not in seen]
                seen.update(self._targets[state])
        self._count(len(states))
        return frozenset(state for state in seen if self._takes[state] is not None)

    def _count(self, steps: int) -> None:
        self._steps += steps
        if self._steps > MAX_STEPS:
            raise _TooLong
