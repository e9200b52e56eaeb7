"""Writes the shape of a string or a number in the keywords that llguidance enforces."""

import math
from decimal import Context
from fractions import Fraction
from functools import cache
from typing import Any

from tokend.daemon.decoding.constraints.json_schema.document import Unenforceable
from tokend.daemon.decoding.constraints.json_schema.patterns import fault_in, plain_patterns
from tokend.daemon.decoding.constraints.json_schema.shapes import Bound, Shape

Node = dict[str, Any]  # of the schema that llguidance is given

_LARGEST = 2**63 - 1024  # llguidance holds a bound as a float, and then as a 64-bit integer
_FLOAT_DIGITS = Context(prec=15)


def sizes(shape: Shape, unit: str) -> Node:
    limits = {f"min{unit}": shape.min_size, f"max{unit}": shape.max_size}
    return {key: size for (key, size), free in zip(limits.items(), (0, math.inf), strict=True) if size != free}


def listed_values(shape: Shape) -> list[Any]:
    values = list(shape.values or ())
    if shape.type != "number":
        return values
    if all(abs(value) > _LARGEST or float(value) != value for value in values):
        raise Unenforceable(f"the number {values[0]} has too many digits; make it a string")
    return [value if value % 1 else int(value) for value in values if abs(value) <= _LARGEST and float(value) == value]


@cache
def string_node(shape: Shape) -> Node | None:
    patterns = [{"pattern": plain} for condition in shape.patterns for plain in plain_patterns(condition)]
    conditions = [{"format": name} for name in shape.formats] + patterns
    node = {"type": "string", **sizes(shape, "Length")}
    if not conditions:
        return node
    node |= conditions[0] | ({"allOf": conditions[1:]} if conditions[1:] else {})
    named = " with ".join([*shape.formats, *(pattern[:100] for pattern, _ in shape.patterns)])
    return _checked(node, f"the string {named} is too intricate; give it one `pattern` or `format`, and no length")


@cache
def number_node(shape: Shape) -> Node | None:
    node: Node = {"type": "integer" if shape.integer else "number"}
    if shape.divisors:
        divisors = shape.divisors + (Fraction(1),) * shape.integer
        step = Fraction(math.lcm(*(d.numerator for d in divisors)), math.gcd(*(d.denominator for d in divisors)))
        if step.denominator == 1:
            node["type"] = "integer"
        node["multipleOf"] = int(step) if step.denominator == 1 else float(step)
    for sign, keyword, bound in [(1, "minimum", shape.low), (-1, "maximum", shape.high)]:
        if bound != Bound():
            node[keyword] = sign * _least(bound, node["type"] == "integer")
    if len(node) == 1:
        return node
    return _checked(node, f"the numbers {node} cannot be listed digit by digit; use rounder bounds or `multipleOf`")


def _least(bound: Bound, integer: bool) -> float:
    """An inclusive bound, since a decimal just inside an exclusive one is read as the very float that it excludes."""
    if bound.value > _LARGEST:
        raise Unenforceable(f"a bound of {abs(bound.value)} is too large; keep it below 9e18")
    if bound.value < -_LARGEST:
        return -_LARGEST
    if integer or abs(bound.value) > 2**53:
        least = math.floor(bound.value) + 1 if bound.exclusive else math.ceil(bound.value)
        return least if float(least) >= least else math.nextafter(least, math.inf)
    if not bound.exclusive:
        return bound.value
    return float(_FLOAT_DIGITS.create_decimal(str(bound.value)).next_plus(_FLOAT_DIGITS)) if bound.value else 1e-30


def _checked(node: Node, advice: str) -> Node | None:
    """None if no value satisfies it."""
    if not (fault := fault_in(node)):
        return node
    if "Unsatisfiable" not in fault:
        raise Unenforceable(advice)
    return None
