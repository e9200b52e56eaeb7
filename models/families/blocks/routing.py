"""How a layer chooses its experts, for the families whose files say so in `expert_*` keys."""

from tokend.kernels.graph import Routing
from tokend.models.families.blocks.metadata import Metadata
from tokend.models.families.blocks.tensors import Tensors

_UNSTATED, _SOFTMAX, _SIGMOID, _SOFTMAX_OF_CHOSEN = range(4)  # the values of expert_gating_func


def read_routing(metadata: Metadata, w: Tensors, *, normalized: bool = False) -> Routing:
    """`normalized` is the family's habit, for a file that does not say whether the shares add up to 1."""
    bias = w.floats("exp_probs_b.bias", metadata.count("expert_count")) if "exp_probs_b.bias" in w else None
    gating = metadata.count("expert_gating_func", _UNSTATED, least=0)
    if gating > _SOFTMAX_OF_CHOSEN:
        raise metadata.unsupported("expert_gating_func", "it routes by softmax or sigmoid")
    # Nemotron and some files of GLM-4.7-Flash do not say. A selection bias is only ever trained with a sigmoid.
    sigmoid = gating == _SIGMOID or (gating == _UNSTATED and bias is not None)
    groups = metadata.count("expert_group_count", 1, least=0) or 1
    return Routing(
        sigmoid=sigmoid,
        bias=bias,
        groups=groups,
        groups_used=metadata.count("expert_group_used_count", most=groups) if groups > 1 else 1,
        group_top=2 if sigmoid else 1,  # as in DeepSeek-V3 and DeepSeek-V2
        normalized=metadata.flag("expert_weights_norm", normalized) or gating == _SOFTMAX_OF_CHOSEN,
        scale=metadata.scale("expert_weights_scale"),
    )
