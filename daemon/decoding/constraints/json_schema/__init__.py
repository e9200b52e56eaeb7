"""Rewrites a JSON Schema as one that llguidance enforces. It may allow fewer values than the original, never more."""
