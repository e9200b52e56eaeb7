"""Turns patterns with look-ahead, and their intersections and complements, into one plain regular expression.

It builds the deterministic automaton from derivatives, minimizes it, and then eliminates its states one by one.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tokend.daemon.decoding.constraints.expressions import (
    ALL,
    NO_MATCH,
    Characters,
    Choice,
    Expression,
    Repeat,
    Series,
    disjoint_parts,
    regex_class,
)
from tokend.daemon.decoding.constraints.json_schema.pattern_syntax import Anchor, Lookahead

MAX_STEPS = 25_000
MAX_REGEX_CHARS = 30_000

_ANY_TEXT = Repeat(Characters(ALL), 0, None)
_END = 0  # stands for the next character when the text has ended


class TooLarge(ValueError):
    pass


class _Not(NamedTuple):
    state: "_State"


# A thread is what the rest of the text must match: nodes in order, each with how often it has repeated so far. A state
# is a choice among sets of threads and negated states, all of which must hold.
_Thread = tuple[tuple[Expression, int], ...]
_State = frozenset[frozenset[_Thread | _Not]]
_FALSE: _State = frozenset()
_TRUE: _State = frozenset([frozenset()])


class Automaton:
    """Of the texts in which each tree is found or not, as the flag beside it says."""

    def __init__(self, conditions: Sequence[tuple[Expression, bool]]) -> None:
        self._steps = 0
        self._alphabet = disjoint_parts(dict.fromkeys(bits for tree, _ in conditions for bits in _classes(tree)))
        start = _TRUE
        for tree, wanted in conditions:
            anchored = isinstance(tree, Choice) and all(map(_is_anchored, tree.items))
            thread = ((_ANY_TEXT, 0),) * (not anchored) + ((tree, 0), (_ANY_TEXT, 0))
            found: _State = frozenset([frozenset([thread])])
            start = _both(start, found if wanted else _negated(found))
        # The first state is kept apart from any later one like it, since only there does `^` match.
        states, numbers = [start], dict[_State, int]()
        self._moves: list[list[int]] = []
        self._accepts: list[bool] = []
        for number, state in enumerate(states):
            self._accepts.append(self._derive(state, _END, number == 0) == _TRUE)
            self._moves.append([])
            for characters in self._alphabet:
                successor = self._derive(state, characters, number == 0)
                if successor not in numbers:
                    numbers[successor] = len(states)
                    states.append(successor)
                self._moves[-1].append(numbers[successor])

    @property
    def empty(self) -> bool:
        return not any(self._accepts)

    def regex(self) -> str:
        blocks = self._equivalent_states()
        start, end = -1, -2
        edges: dict[int, dict[int, str]] = {start: {blocks[0]: ""}}
        for block, state in {block: state for state, block in enumerate(blocks)}.items():
            sets: dict[int, int] = {}
            for characters, target in zip(self._alphabet, self._moves[state], strict=True):
                sets[blocks[target]] = sets.get(blocks[target], 0) | characters
            edges[block] = {target: regex_class(bits) for target, bits in sets.items()}
            edges[block] |= {end: ""} if self._accepts[state] else {}
        while len(edges) > 1:
            sources: dict[int, list[int]] = {state: [] for state in edges if state != start}
            for source, targets in edges.items():
                for target in targets.keys() - {source, end}:
                    sources[target].append(source)
            self._count(len(edges))
            _, state = min(
                (
                    (len(before) - 1) * sum(map(len, edges[s].values()))
                    + len(edges[s]) * sum(len(edges[b][s]) for b in before),
                    s,
                )
                for s, before in sources.items()
            )
            exits = edges.pop(state)
            loop = f"(?:{exits.pop(state)})*" if state in exits else ""
            for source in sources[state]:
                entry = edges[source].pop(state) + loop
                for target, rest in exits.items():
                    other = edges[source].get(target)
                    edges[source][target] = entry + rest if other is None else f"(?:{other}|{entry}{rest})"
                    if len(edges[source][target]) > MAX_REGEX_CHARS:
                        raise TooLarge
        return f"^{edges[start].get(end, NO_MATCH)}$"

    def _equivalent_states(self) -> list[int]:
        """A number for each state, which is the same for states that accept the same texts."""
        blocks = [int(accepts) for accepts in self._accepts]
        while True:
            self._count(len(blocks) * len(self._alphabet) // 32)
            numbers: dict[tuple[int, ...], int] = {}
            finer = [
                numbers.setdefault((block, *(blocks[target] for target in moves)), len(numbers))
                for block, moves in zip(blocks, self._moves, strict=True)
            ]
            if len(numbers) == len(set(blocks)):
                return finer
            blocks = finer

    def _derive(self, state: _State, characters: int, at_start: bool) -> _State:
        """What must match after one of these characters."""
        result = _FALSE
        for terms in state:
            joint = _TRUE
            for term in terms:
                if isinstance(term, _Not):
                    joint = _both(joint, _negated(self._derive(term.state, characters, at_start)))
                else:
                    joint = _both(joint, self._advance(term, characters, at_start, ()))
            self._count(len(joint))
            result |= joint
        return _TRUE if result >= _TRUE else result

    def _advance(self, thread: _Thread, characters: int, at_start: bool, entered: tuple[_Thread, ...]) -> _State:
        """`entered` has the repeats begun since the last character, which would loop if their item can be empty."""
        self._count(1)
        if not thread:
            return _TRUE if characters == _END else _FALSE
        if thread == ((_ANY_TEXT, 0),):
            return _TRUE
        (node, count), rest = thread[0], thread[1:]
        options: list[_Thread] = []
        match node:
            case Characters() if node.bits & characters:
                return frozenset([frozenset([rest])])
            case Series():
                options = [tuple((item, 0) for item in node.items) + rest]
            case Choice():
                options = [((item, 0), *rest) for item in node.items]
            case Anchor() if at_start if node.at_start else characters == _END:
                options = [rest]
            case Repeat() if thread not in entered:
                entered += (thread,)
                options = [rest] * (count >= node.least)
                if count != node.most:
                    done = min(count + 1, node.least) if node.most is None else count + 1
                    options.append(((node.item, 0), (node, done), *rest))
            case Lookahead():
                ahead = self._advance(((node.item, 0), (_ANY_TEXT, 0)), characters, at_start, ())
                after = self._advance(rest, characters, at_start, entered)
                return _both(ahead if node.wanted else _negated(ahead), after)
        return _FALSE.union(*[self._advance(option, characters, at_start, entered) for option in options])

    def _count(self, steps: int) -> None:
        self._steps += steps
        if self._steps > MAX_STEPS:
            raise TooLarge


def _both(one: _State, other: _State) -> _State:
    return frozenset(these | those for these in one for those in other)


def _negated(state: _State) -> _State:
    return _FALSE if state >= _TRUE else frozenset([frozenset([_Not(state)])]) if state else _TRUE


def _is_anchored(option: Expression) -> bool:
    return isinstance(option, Series) and any(isinstance(item, Anchor) and item.at_start for item in option.items[:1])


def _classes(node: Expression) -> Iterator[int]:
    if isinstance(node, Characters):
        yield node.bits
    elif isinstance(node, Repeat | Lookahead):
        yield from _classes(node.item)
    elif isinstance(node, Series | Choice):
        for item in node.items:
            yield from _classes(item)
