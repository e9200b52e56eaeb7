"""Pictures, and the image encoders that turn them into rows for a language model."""
