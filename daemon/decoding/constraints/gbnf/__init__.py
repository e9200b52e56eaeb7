"""GBNF, the grammar format of llama.cpp, written as llguidance's Lark with the same meaning."""
