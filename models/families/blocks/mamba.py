"""The Mamba-2 block of hybrid models, from a file's `ssm.*` keys."""

from tokend.kernels.graph import Activation, Rows
from tokend.kernels.ops import Ops
from tokend.models.families.blocks.metadata import Metadata
from tokend.models.families.blocks.tensors import Tensors


def mamba2(ops: Ops, x: Rows, metadata: Metadata, w: Tensors, eps: float, *, residual: Rows) -> Rows:
    heads, inner = metadata.count("ssm.time_step_rank"), metadata.count("ssm.inner_size")
    groups, state_size = metadata.count("ssm.group_count"), metadata.count("ssm.state_size")
    if inner % heads or heads % groups:
        raise metadata.invalid("ssm.time_step_rank", f"a divisor of {inner} columns and a multiple of {groups} groups")
    channels = inner + 2 * groups * state_size
    gate, xbc, steps = ops.linear(x, *w.split("ssm_in", inner, channels, heads))
    xbc = ops.convolve(
        xbc,
        w.floats("ssm_conv1d", channels, metadata.count("ssm.conv_kernel")),
        bias=w.floats("ssm_conv1d.bias", channels) if "ssm_conv1d.bias" in w else None,
        activation=Activation.SILU,
    )
    scanned = ops.selective_scan(
        xbc,
        steps,
        groups=groups,
        state_size=state_size,
        decay=w.bare("ssm_a", heads),
        step_bias=w.floats("ssm_dt.bias", heads),
        skip=w.bare("ssm_d", heads),
    )
    gated = ops.multiply(scanned, ops.activate(gate, Activation.SILU))
    normed = ops.rms_norm(gated, w.floats("ssm_norm", groups, inner // groups).ravel(), eps, size=inner // groups)
    return ops.linear_add(normed, w.linear("ssm_out"), residual=residual)
