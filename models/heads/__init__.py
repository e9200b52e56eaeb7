"""Prediction heads: small graphs that guess further tokens from a model's hidden rows. No answer depends on them."""
