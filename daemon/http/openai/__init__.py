"""OpenAI's three dialects: chat completions, completions and responses."""
