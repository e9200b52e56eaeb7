"""Qwen2 and Qwen2.5: Llama with the rope across the halves of a head. Its biases come with their weights."""

from tokend.models.families.llama import Llama


class Qwen2(Llama):
    interleaved_rope = False


ADAPTER = Qwen2
