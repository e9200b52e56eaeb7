"""What a file is to a model, going by its name."""

import re
from pathlib import Path

SPLIT_NAME = re.compile(r"(?P<stem>.+)-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf")

_CHECKPOINT_FILE = (
    r"(config|generation_config|(pre)?processor_config|chat_template|tokenizer|tokenizer_config)\.json"
    r"|model\.safetensors\.index\.json|model[^/]*\.safetensors"
    r"|chat_template\.jinja|additional_chat_templates/tool_use\.jinja"
    r"|(modules|sentence_bert_config|config_sentence_transformers)\.json"
    r"|\d+_\w+/(config\.json|model\.safetensors)"  # a module of sentence-transformers, such as 2_Dense
)


def part_names(name: str) -> list[str]:
    """The names of all of a model's files, from that of any one."""
    if (split := SPLIT_NAME.fullmatch(name)) is None:
        return [name]
    return [f"{split['stem']}-{number:05}-of-{split['count']}.gguf" for number in range(1, int(split["count"]) + 1)]


def projector_of(conversion: Path) -> Path:
    """Where a converted model's image encoder goes."""
    return conversion.with_name(f"{conversion.name.removesuffix('.gguf')}.mmproj.gguf")


def is_checkpoint_file(name: str) -> bool:
    """Whether a conversion reads this file of a repository or folder."""
    return re.fullmatch(_CHECKPOINT_FILE, name) is not None


def describes_checkpoint(name: str) -> bool:
    """Whether it is one of the small files that show, with config.json, whether a model can be converted."""
    return is_checkpoint_file(name) and name.endswith(("/config.json", "modules.json", "_sentence_transformers.json"))


def files_under(folder: Path) -> list[str]:
    """Named as a repository names them. Quantizations are often kept a folder down."""
    return sorted(
        str(path.relative_to(folder)) for depth in ("*", "*/*") for path in folder.glob(depth) if path.is_file()
    )
