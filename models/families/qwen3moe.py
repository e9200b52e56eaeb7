"""Qwen3 with routed experts, which its adapter runs wherever a file has an `expert_count`."""

from tokend.models.families.qwen3 import Qwen3

ADAPTER = Qwen3
