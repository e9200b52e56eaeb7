"""Text encoders: the models that give a vector or a score for a whole input."""
