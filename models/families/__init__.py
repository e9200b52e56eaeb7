"""One adapter per GGUF architecture, in a module of that name. `blocks` holds what they share."""
