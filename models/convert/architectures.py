"""Which conversion a folder's config.json asks for."""

from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from tokend.models.convert import decoders, encoders, hybrids
from tokend.models.convert.checkpoint import read_config
from tokend.models.convert.config import Architecture, unsupported
from tokend.models.convert.sentence_modules import SentenceModules, ends_in_vector_or_score

_BY_MODEL_TYPE: dict[str, type[Architecture]] = {
    "llama": decoders.Llama,
    "mistral": decoders.Mistral,
    "ministral3": decoders.Mistral3,
    "smollm3": decoders.SmolLm3,
    "granite": decoders.Granite,
    "granitemoe": decoders.GraniteMoe,
    "phi3": decoders.Phi3,
    "qwen2": decoders.Qwen2,
    "qwen3": decoders.Qwen3,
    "qwen3_vl_text": decoders.Qwen3Vl,
    "gpt2": decoders.Gpt2,
    "granitemoehybrid": hybrids.GraniteHybrid,
    "nemotron_h": hybrids.NemotronH,
    "lfm2": hybrids.Lfm2,
    "lfm2_moe": hybrids.Lfm2Moe,
}
_ALWAYS_ENCODERS: dict[str, type[Architecture]] = {
    "bert": encoders.Bert,
    "distilbert": encoders.DistilBert,
    "roberta": encoders.Roberta,
    "xlm-roberta": encoders.Roberta,
    "nomic_bert": encoders.NomicBert,
}
# These are language models, unless the folder says how their rows become a vector or a score.
_SOMETIMES_ENCODERS: dict[str, type[Architecture]] = {
    "gemma3_text": encoders.GemmaEmbedding,
    "qwen3": encoders.PooledQwen3,
}
_OTHER_JOBS = ("ForTokenClassification", "ForQuestionAnswering", "ForMultipleChoice")


class _Identity(Struct):
    model_type: str
    architectures: list[str] | None = None
    quantization_config: dict[str, Any] | None = None

    @property
    def classifies(self) -> bool:
        return any(name.endswith("ForSequenceClassification") for name in self.architectures or ())


def read_architecture(folder: Path) -> tuple[Architecture, SentenceModules | None]:
    """With an encoder's modules. Refuses all that config.json and those show cannot be converted."""
    identity = read_config(folder, _Identity)
    encoder = _ALWAYS_ENCODERS.get(identity.model_type)
    if identity.model_type in _SOMETIMES_ENCODERS and (identity.classifies or ends_in_vector_or_score(folder)):
        encoder = _SOMETIMES_ENCODERS[identity.model_type]
    if not (kind := encoder or _BY_MODEL_TYPE.get(identity.model_type)):
        known = f"{', '.join(_BY_MODEL_TYPE)}, and encoders of {', '.join(_ALWAYS_ENCODERS | _SOMETIMES_ENCODERS)}"
        raise unsupported(f"the model_type {identity.model_type!r}", known)
    if identity.quantization_config:
        raise unsupported(f"weights quantized by {identity.quantization_config.get('quant_method')}", "floats")
    architecture = read_config(folder, kind)
    architecture.settings()
    if encoder is None:
        return architecture, None
    other_jobs = [name for name in identity.architectures or () if name.endswith(_OTHER_JOBS)]
    if other_jobs and not ends_in_vector_or_score(folder):
        raise unsupported(other_jobs[0], "encoders that give a vector or a score for a whole text")
    # An encoder's checkpoint often lacks the output matrix that its config.json promises.
    return replace(architecture, tie_word_embeddings=None), SentenceModules(folder, identity.classifies)
