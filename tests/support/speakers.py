"""A vocabulary and a scrap of a template for each convention, and replies as its models write them."""

import codecs
import json
from functools import cache

from vocabularies import byte_level, vocabulary_file

from tokend.models.text.conventions import choose_convention
from tokend.models.text.tokenizer import Tokenizer

THINK = ["<think>", "</think>"]
TAGS = [*THINK, "<tool_call>", "</tool_call>"]
CALLS_BEGIN, CALL_BEGIN, SEP, CALL_END, CALLS_END = DEEPSEEK = [
    f"<｜tool▁{words}｜>" for words in ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")
]
KIMI = [
    f"<|tool_{words}|>"
    for words in ["calls_section_begin", "call_begin", "call_argument_begin", "call_end", "calls_section_end"]
]
DSML = "｜DSML｜"
# What a template has that tells its convention, and its markers.
SPEAKERS = {
    "qwen-json": ("<think>\\n</think><tool_call>", TAGS),
    "qwen-xml": ("<think>\\n</think><tool_call><function=f><parameter=k>", TAGS),
    "glm": ("<think></think><tool_call><arg_key>", [*TAGS, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]),
    "gemma4": (
        "<|channel>thought\\n<|tool_call>",
        ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'],
    ),
    "gpt-oss": ("<|channel|><|message|>", ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"]),
    "llama3": ("<|start_header_id|>", ["<|python_tag|>"]),
    "mistral": ("[THINK][TOOL_CALLS][CALL_ID][ARGS]", ["[THINK]", "[/THINK]", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"]),
    "mistral-list": ("[TOOL_CALLS]", ["[TOOL_CALLS]"]),
    "deepseek": (f"<think>{SEP}", [*THINK, *DEEPSEEK]),
    "deepseek r1": (f"<think>\\n{SEP}```json", [*THINK, *DEEPSEEK]),
    "dsml": (f"<think>{DSML}function_calls>", [*THINK, DSML]),
    "dsml4": (f"<think>{DSML}tool_calls>", [*THINK, DSML]),
    "kimi": ("<think>" + "".join(KIMI), [*THINK, *KIMI]),
    "lfm": ("<think><|tool_call_start|>", [*THINK, "<|tool_call_start|>", "<|tool_call_end|>"]),
    "granite3": ("<|tool_call|>", ["<|tool_call|>"]),
    "nemotron": ("<TOOLCALL>", ["<TOOLCALL>", "</TOOLCALL>"]),
    "plain": ("", [*TAGS, "<|python_tag|>"]),
}
MARKER_KINDS = ["control", "user-defined", "text"]
END = "<|im_end|>"
PROMPT = "<|im_start|>assistant\n"


def tool(name, **parameters):
    return {"type": "function", "function": {"name": name, "parameters": {"type": "object", **parameters}}}


class Speakers:
    def __init__(self, folders):
        self._folders = folders
        self.get = cache(self._get)

    def _get(self, speaker, kind="control"):
        template, markers = SPEAKERS[speaker]
        oracle = type(_trained()).from_str(_trained().to_str())
        oracle.add_special_tokens([END, "<|im_start|>", "<|return|>", "<|call|>"])
        if kind != "text":
            (oracle.add_special_tokens if kind == "control" else oracle.add_tokens)(markers)
        return choose_convention(Tokenizer(vocabulary_file(self._folders.mktemp("speaker"), oracle)), template)


_trained = cache(byte_level)


class Listener:
    """Feeds a parser as the daemon does, and joins the pieces as a client does."""

    def __init__(self, convention, tools, prompt=PROMPT, tool_choice="auto"):
        self.tokenizer = convention.tokenizer
        self.parser = convention.parser(self.tokenizer.encode(prompt, True), tools, tool_choice)
        self.content, self.reasoning, self.pieces = "", "", []
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")

    def feed(self, tokens):
        for token in self.tokenizer.encode(tokens, True) if isinstance(tokens, str) else tokens:
            self.hear(self.parser.feed(token, self._characters.decode(self.tokenizer.piece(token))))
        return self

    def hear(self, delta):
        self.content += delta.content
        self.reasoning += delta.reasoning
        self.pieces += delta.tool_calls

    def finish(self):
        """The content, the reasoning and the calls, once the pieces are seen to join to them."""
        self.hear(self.parser.finish())
        reply, streamed = self.parser.reply(), {}
        for piece in self.pieces:
            assert (piece.id is None) == (piece.name is None) == (piece.index in streamed)
            function = {"name": piece.name, "arguments": ""}
            call = streamed.setdefault(piece.index, {"id": piece.id, "type": "function", "function": function})
            call["function"]["arguments"] += piece.arguments
        assert (self.content, self.reasoning or None) == (reply.content, reply.reasoning)
        ids = {call["id"] for call in reply.tool_calls}
        assert [call for call in streamed.values() if call["id"] in ids] == reply.tool_calls
        self.num_void = len(streamed) - len(ids)
        calls = [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in reply.tool_calls]
        return reply.content, reply.reasoning, calls
