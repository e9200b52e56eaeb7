"""What a sentence-transformers folder does around its transformer: modules.json, and the files that it leads to."""

from pathlib import Path

from msgspec import Struct
from msgspec.structs import astuple

from tokend.kernels.errors import BadModel, Unsupported
from tokend.models.convert.checkpoint import StoredTensor, list_tensors, read_json
from tokend.models.convert.config import Count, Settings, Size
from tokend.models.convert.tokenizer_json import TokenizerConfig
from tokend.models.encoders.pooling import Pooling
from tokend.models.file_names import is_checkpoint_file

_POOLINGS = {"mean": Pooling.MEAN, "cls": Pooling.FIRST, "lasttoken": Pooling.LAST}
_ACTIVATIONS = {"Identity": None, "Tanh": "tanh"}
_SCORED = ["Transformer", "LogitScore"]
_DOCUMENT_PROMPTS = ("document", "passage", "corpus")  # the names that sentence-transformers tries, in its order


class _Module(Struct):
    path: str
    type: str

    @property
    def kind(self) -> str:
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


class _TransformerConfig(Struct):
    max_seq_length: Size | None = None
    do_lower_case: bool = False


class _ModelConfig(Struct):
    model_type: str | None = None
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: int | None = None


class _DenseConfig(Struct):
    in_features: Size
    out_features: Size
    activation_function: str = "Tanh"
    module_input_name: str | None = None
    use_residual: bool = False


class _ScoreConfig(Struct):
    true_token_id: Count
    false_token_id: Count | None = None


class SentenceModules:
    """Refuses all that tokend could not do as sentence-transformers does. A folder may have no modules at all."""

    def __init__(self, folder: Path, classifies: bool) -> None:
        """`classifies` is whether the transformer has a head of its own for scoring."""
        self._folder = folder
        modules = _list_modules(folder)
        kinds = [module.kind for module in modules]
        dense = [module for module in modules if module.kind == "Dense"]
        pooled = ["Transformer", "Pooling", *["Dense"] * len(dense), "Normalize"]
        if kinds not in ([], pooled[:1], pooled[:-1], pooled, _SCORED) or (modules and modules[0].path):
            known = "Transformer with Pooling, Dense ones and Normalize, or with LogitScore"
            raise self._unsupported(f"the modules {', '.join(kinds)}", known)
        self._dense = {f"dense_{number}": self._place(module) for number, module in enumerate(dense, 2)}
        self.answer_tokens: list[int] = []  # of a language model that reranks: its "yes", and its "no" if it has one
        self.pooling: Pooling | None = Pooling.RANK if classifies else None  # None where the folder does not say
        if kinds == _SCORED:
            score = read_json(self._place(modules[1]) / "config.json", _ScoreConfig)
            self.answer_tokens = [token for token in astuple(score) if token is not None]
            self.pooling = Pooling.RANK
        elif "Pooling" in kinds:
            self.pooling = self._read_pooling(self._place(modules[1]))
        transformer = read_json(folder / "sentence_bert_config.json", _TransformerConfig, optional=True)
        self.lowercases, self._longest = transformer.do_lower_case, transformer.max_seq_length
        model = read_json(folder / "config_sentence_transformers.json", _ModelConfig, optional=True)
        if model.truncate_dim:
            raise self._unsupported("truncate_dim", "whole vectors")
        if model.model_type == "CrossEncoder" and self.pooling is not Pooling.RANK:
            raise self._unsupported("a score from pooled rows", "cross-encoders that end in a classifier or LogitScore")
        self.prompts = {name: text for name, text in model.prompts.items() if text}
        self.default_prompt = self.prompts.get(model.default_prompt_name or "")
        if document := next(filter(None, map(self.prompts.get, _DOCUMENT_PROMPTS)), None):
            self.prompts["document"] = document
        self._dense_settings = self._read_dense_settings()

    def settings(self) -> Settings:
        tokenizer = read_json(self._folder / "tokenizer_config.json", TokenizerConfig, optional=True)
        longest = self._longest or tokenizer.model_max_length or 0
        return self._dense_settings | {"max_sequence_length": int(longest) if 1 <= longest < 2**31 else None}

    def tensors(self) -> dict[str, StoredTensor]:
        """By their GGUF names."""
        return {
            f"{name}.{stored_name.removeprefix('linear.')}": stored
            for name, folder in self._dense.items()
            for stored_name, stored in list_tensors(folder, ()).items()
        }

    def _read_dense_settings(self) -> Settings:
        settings: Settings = {}
        for name, folder in self._dense.items():
            config = read_json(folder / "config.json", _DenseConfig)
            activation = config.activation_function.rpartition(".")[2]
            if activation not in _ACTIVATIONS:
                raise self._unsupported(f"a dense layer with {activation}", "those with Tanh or no activation")
            if config.use_residual or config.module_input_name not in (None, "sentence_embedding"):
                raise self._unsupported("a dense layer with a residual, or of tokens", "plain ones after pooling")
            settings |= {f"{name}_feat_in": config.in_features, f"{name}_feat_out": config.out_features}
            settings[f"{name}_activation"] = _ACTIVATIONS[activation]
        return settings

    def _place(self, module: _Module) -> Path:
        if not is_checkpoint_file(f"{module.path}/config.json"):
            listing = self._folder / "modules.json"
            raise BadModel(f"{listing} names {module.path!r}, where a folder beside it such as 1_Pooling is needed.")
        return self._folder / module.path

    def _read_pooling(self, folder: Path) -> Pooling:
        config = read_json(folder / "config.json", dict[str, bool | int | str | list[str] | None])
        flags = [key.removeprefix("pooling_mode_") for key, on in config.items() if "pooling_mode_" in key and on]
        named = config.get("pooling_mode") or [flag.removesuffix("_tokens").removesuffix("_token") for flag in flags]
        mode = " and ".join(named) if isinstance(named, list) else str(named)
        if mode == "mean_sqrt_len" and not self._dense:  # it differs from the mean only in length
            return Pooling.MEAN
        if mode not in _POOLINGS:
            raise self._unsupported(f"pooling by {mode or 'nothing'}", f"pooling by one of {', '.join(_POOLINGS)}")
        if config.get("include_prompt") is False:
            raise self._unsupported("pooling that leaves out the prompt", "pooling of the whole input")
        return _POOLINGS[mode]

    def _unsupported(self, what: str, known: str) -> Unsupported:
        return Unsupported(
            f"The model's sentence-transformers files ask for {what}, and tokend converts only {known}. Use another."
        )


def ends_in_vector_or_score(folder: Path) -> bool:
    """Whatever config.json says that the transformer was trained for."""
    return any(module.kind in ("Pooling", "LogitScore") for module in _list_modules(folder))


def _list_modules(folder: Path) -> list[_Module]:
    path = folder / "modules.json"
    return read_json(path, list[_Module]) if path.exists() else []
