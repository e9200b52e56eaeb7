"""A tiny model for the HTTP tests, and ways to put words in its mouth, since its weights are random."""

import json

from blueprints import _tokenizer
from gguf import TokenType
from tiny_models import CONTROL, VOCAB, write_tiny_model

# It renders a reply just as the model wrote it, so a conversation that is sent back whole is a prefix of the next.
TEMPLATE = (
    "{{ tools | tojson if tools }}{{ reasoning_effort if reasoning_effort is defined and enable_thinking }}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n<think>"
    "{{ '</think>' if enable_thinking is false }}{% endif %}"
)
CONTEXT = 1500
USER = [{"role": "user", "content": "Is it high tide?"}]
PORT = {"type": "object", "properties": {"port": {"enum": ["Brest", "Cork"]}}, "required": ["port"]}
FUNCTIONS = [{"name": name, "description": f"The {name} at a port", "parameters": PORT} for name in ("tide", "wind")]
CALLS = [("tide", {"port": "Brest"}), ("wind", {"port": "Cork"})]
CALLING = "Let me look." + "".join(
    f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>" for name, arguments in CALLS
)
# Fields that make every free token a "z", so that a decode ends only at a limit.
SNORING = {"logit_bias": {str(ord("z")): 100}}
# Likewise, with tokens that have no text.
SILENT = {"logit_bias": {str(CONTROL["<|im_start|>"]): 100}, "ignore_eos": True}
# Likewise, with the token that opens a call.
EAGER = {"logit_bias": {str(VOCAB): 100}, "parallel_tool_calls": False}


def write_thinker(path):
    """Its template has tools and thoughts."""
    metadata = _tokenizer(VOCAB + 1) | {"tokenizer.chat_template": TEMPLATE}
    metadata["tokenizer.ggml.tokens"][VOCAB] = "<tool_call>"
    metadata["tokenizer.ggml.token_type"][VOCAB] = int(TokenType.USER_DEFINED)
    return write_tiny_model(path, "llama", vocab=VOCAB + 1, metadata=metadata)


def saying(text):
    """Fields that make the answer this text, and any thought a row of z's."""
    return {"grammar": f"root ::= {json.dumps(text, ensure_ascii=False)}", **SNORING}
