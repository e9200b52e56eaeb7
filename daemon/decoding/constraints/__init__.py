"""Schemas, regular expressions, grammars and choices, enforced token by token with llguidance."""
