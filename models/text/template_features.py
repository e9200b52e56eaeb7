"""What a chat template shows that its model can do. Apart from `conventions`, which start-up has no time to import."""

_THOUGHT_SIGNS = ("<think>", "</think>", "[THINK]", "[/THINK]", "<|channel>thought", "<channel|>", "<|channel|>")


def reads_tools(template: str) -> bool:
    return "tools" in template


def shows_thoughts(template: str) -> bool:
    return any(sign in template for sign in _THOUGHT_SIGNS)
