"""Which activations are rounded within the bounds of native/ops/quantize.h, and which plainly, which is faster."""

from tokend.kernels import graph
from tokend.kernels.graph import Graph, Linear, Rows
from tokend.kernels.weights import Weight

# The types whose codes are at most 16 in magnitude, as native/ops/unpack.h gives them and less a centered type's zero
# code. A 16-bit sum holds 16 products of such codes with any bytes. Q2_K's are not among them: they stay shifted.
_SMALL_CODES = {
    *("Q4_0", "Q4_1", "Q5_0", "Q3_K", "Q4_K", "MXFP4"),
    *("IQ3_S", "IQ1_M", "IQ1_S", "Q2_0", "Q1_0", "TQ2_0", "TQ1_0"),
}

Multiplying = graph.Project | graph.ProjectHeads | graph.Gated | graph.Experts


def input_linears(node: Multiplying) -> list[Linear]:
    """The matrices that read the node's `x`, a gate first."""
    if isinstance(node, graph.Project | graph.ProjectHeads):
        return [node.linear]
    return [node.gate, node.up] if node.gate else [node.up]


def is_quantized(weight: Weight) -> bool:
    return weight.type.block_weights > 1


def needs_bounds(weight: Weight) -> bool:
    return is_quantized(weight) and weight.type.name not in _SMALL_CODES


def bounded_values(model: Graph) -> set[Rows]:
    """Those that some matrix needs so. It looks at the whole model, so that a split into stages moves no bit."""
    products = (node for node in model.nodes() if isinstance(node, Multiplying))
    return {node.x for node in products for linear in input_linears(node) if needs_bounds(linear.weight)}
