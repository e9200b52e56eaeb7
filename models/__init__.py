"""Model files, their tokenizers and chat templates, and one adapter per family."""
