"""Defaults that both the command line's help and the code behind it need."""

DRAFT_SOURCES = ("context", "memory", "head", "model")
IDLE_SECONDS = 600
MAX_TOKENS = 1024
CHAT_MAX_TOKENS = 4096  # a chat lets the model think, and Ctrl-C can stop it
