"""Schemas, regular expressions, grammars and choices, enforced token by token with llguidance.

A small grammar can make llguidance overflow its stack, abort, or work for minutes, at any token and not only the first.
So it never runs in the daemon: each constrained decode has a worker process, under limits.
"""
