"""Between text and tokens: the tokenizer, chat templates, infill and replies."""
