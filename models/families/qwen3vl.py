"""Qwen3-VL's text model, which is Qwen3: on text, its rope's three position axes are all equal."""

from tokend.models.families.qwen3 import Qwen3

ADAPTER = Qwen3
