"""`tokend ask`, `connect` and `stop`: a background daemon for shell scripts."""
