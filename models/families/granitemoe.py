"""Granite 3 with routed experts, which its adapter runs wherever a file has an `expert_count`."""

from tokend.models.families.granite import Granite

ADAPTER = Granite
