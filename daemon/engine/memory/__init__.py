"""Model state in memory: pages, the prefix tree, and who keeps what alive."""
