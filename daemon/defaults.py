"""Defaults that both the command line's help and the code behind it need."""

IDLE_SECONDS = 600
MAX_TOKENS = 1024
