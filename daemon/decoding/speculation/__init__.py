"""Guesses at the coming tokens, which one step then verifies. They change how long a decode takes, never its tokens."""
