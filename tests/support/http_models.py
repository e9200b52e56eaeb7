"""A tiny model for the HTTP tests, and ways to put words in its mouth, since its weights are random."""

import json

from tiny_models import CONTROL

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


def saying(text):
    """Fields that make the answer this text, and any thought a row of z's."""
    return {"grammar": f"root ::= {json.dumps(text, ensure_ascii=False)}", **SNORING}
