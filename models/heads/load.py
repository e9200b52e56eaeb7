"""From a file that holds a prediction head to its graph."""

from tokend.models.companions import ASSISTANT
from tokend.models.gguf_file import GGUFFile
from tokend.models.heads.gemma4_assistant import load_assistant
from tokend.models.heads.head import Head
from tokend.models.heads.nextn import load_nextn
from tokend.models.load import Model


def load_head(file: GGUFFile, model: Model) -> Head:
    """`file` is the model's own, or one for which `companions.is_head` holds."""
    return (load_assistant if file.metadata.get("general.architecture") == ASSISTANT else load_nextn)(file, model)
