"""The operations that models are made of, and the backends that run them."""
