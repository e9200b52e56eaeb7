"""Model state in files: snapshots, and the disk cache."""
