"""What an encoder's file holds beyond its transformer: how rows become a vector or a score, and its prompts."""

import logging
import re
from pathlib import Path

from tokend.kernels.errors import BadModel, BadRequest, Unsupported
from tokend.models.convert.checkpoint import read_json
from tokend.models.convert.config import Architecture, Settings
from tokend.models.convert.encoder_tokenizers import encoder_tokenizer_metadata
from tokend.models.convert.sentence_modules import SentenceModules
from tokend.models.convert.tensors import EMBEDDING, OUTPUT, PlannedTensor, plan_tensors
from tokend.models.convert.tokenizer_files import chat_templates
from tokend.models.convert.tokenizer_json import TokenizerConfig
from tokend.models.encoders.inputs import PAIR_TEMPLATE_KEY
from tokend.models.encoders.load import PROMPT_KEY
from tokend.models.encoders.pooling import Pooling
from tokend.models.text.template import TemplateRenderer

log = logging.getLogger(__name__)

_CLASSIFIER = "cls.output.weight"
_NAMES_DOCUMENT_ROLE = re.compile(r"""["']document["']""")


def plan_text_encoder(
    folder: Path, architecture: Architecture, modules: SentenceModules
) -> tuple[dict[str, PlannedTensor], dict[str, object]]:
    """The file's tensors and its metadata."""
    if modules.pooling is None:
        log.warning("no modules.json says how to pool this model's rows, so its vectors are their mean")
    pooling = modules.pooling or Pooling.MEAN
    tensors = _plan_tensors(folder, architecture, modules)
    settings: Settings = {"block_count": architecture.layers, **architecture.settings(), **modules.settings()}
    settings["pooling_type"] = pooling.value
    metadata = encoder_tokenizer_metadata(folder, architecture.vocab_size, modules.lowercases)
    if types := tensors.get("token_types.weight"):
        metadata["tokenizer.ggml.token_type_count"] = types.shape[0]
    if pooling is not Pooling.RANK:
        metadata |= {PROMPT_KEY + name: text for name, text in modules.prompts.items()}
        if modules.default_prompt:
            log.warning(f"this model expects {modules.default_prompt!r} before a text, and `embed` does not add that")
    elif settings["attention.causal"]:
        metadata[PAIR_TEMPLATE_KEY] = _pair_template(folder, modules.default_prompt)
    elif modules.default_prompt:
        raise Unsupported(f"{folder} is a cross-encoder with a default prompt, which tokend cannot convert.")
    if len(modules.answer_tokens) == 2:
        metadata[f"{architecture.family}.classifier.output_labels"] = ["yes", "no"]
    return tensors, {f"{architecture.family}.{key}": value for key, value in settings.items()} | metadata


def _plan_tensors(folder: Path, architecture: Architecture, modules: SentenceModules) -> dict[str, PlannedTensor]:
    tensors = plan_tensors(folder, architecture)
    output, answers = tensors.pop(OUTPUT, tensors[EMBEDDING]), modules.answer_tokens
    if answers:  # of all the logits, only theirs are ever read
        if max(answers) >= output.shape[0]:
            raise BadModel(f"{folder}: LogitScore names the token {max(answers)}, and there are {output.shape[0]}.")
        tensors[_CLASSIFIER] = PlannedTensor((len(answers), *output.shape[1:]), lambda: output.read()[answers])
    elif modules.pooling is not Pooling.RANK:
        tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith("cls.")}
    elif _CLASSIFIER not in tensors:
        raise BadModel(f"{folder} lacks the weights of the classifier that config.json declares.")
    return tensors | {name: PlannedTensor(stored.shape, stored.mapped) for name, stored in modules.tensors().items()}


def _pair_template(folder: Path, instruction: str | None) -> str:
    """A language model reads a pair through its chat template, and GGUF holds the result with a gap for each text."""
    config = read_json(folder / "tokenizer_config.json", TokenizerConfig, optional=True)
    source = str(chat_templates(folder, config).get("tokenizer.chat_template", ""))
    refusal = Unsupported(
        f"{folder} has no chat template that takes the roles query and document, so nothing says how this reranker "
        "reads a pair. Use a GGUF of this model."
    )
    if not _NAMES_DOCUMENT_ROLE.search(source):
        raise refusal
    turns = {"system": instruction, "query": "{query}", "document": "{document}"}
    messages = [{"role": role, "content": content} for role, content in turns.items() if content]
    try:
        return TemplateRenderer().render(source, {"messages": messages, "tools": None}, {}).text
    except (BadRequest, Unsupported):
        raise refusal from None
