"""Sessions, their cached model state, and the scheduler that batches their work."""
