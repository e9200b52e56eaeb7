"""The parts that adapters are made of."""
