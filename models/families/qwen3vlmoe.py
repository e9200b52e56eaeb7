"""Qwen3-VL's text model with routed experts."""

from tokend.models.families import qwen3vl

ADAPTER = qwen3vl.ADAPTER
