"""The model used when none is named. It stands alone so that a warm `ask` can know it without importing more."""

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
