"""Which activations are rounded within the bounds of native/ops/quantize.h, and which plainly, which is faster."""

from tokend.kernels import graph
from tokend.kernels.graph import Graph, Linear, Node, Rows
from tokend.kernels.weights import Weight

# The types whose codes are at most 16 in magnitude, as native/ops/unpack.h gives them and less a centered type's zero
# code. A 16-bit sum holds 16 products of such codes with any bytes. Q2_K's are not among them: they stay shifted.
_SMALL_CODES = {
    *("Q4_0", "Q4_1", "Q5_0", "Q3_K", "Q4_K", "MXFP4"),
    *("IQ3_S", "IQ1_M", "IQ1_S", "Q2_0", "Q1_0", "TQ2_0", "TQ1_0"),
}


def needs_bounds(weight: Weight) -> bool:
    return weight.type.block_weights > 1 and weight.type.name not in _SMALL_CODES


def _products(node: Node) -> list[tuple[Rows, Linear | None]]:
    match node:
        case graph.Project() | graph.ProjectHeads():
            return [(node.x, node.linear)]
        case graph.Gated() | graph.Experts():
            return [(node.x, node.gate), (node.x, node.up)]
    return []


def bounded_values(model: Graph) -> set[Rows]:
    """Those that some matrix needs so. It looks at the whole model, so that a split into stages moves no bit."""
    return {x for node in model.nodes() for x, linear in _products(node) if linear and needs_bounds(linear.weight)}
