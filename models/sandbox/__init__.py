"""Runs strangers' programs, such as chat templates and grammars, in processes with limits on time and memory."""
