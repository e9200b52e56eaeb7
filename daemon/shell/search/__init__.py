"""`tokend search`: the passages of some files that are nearest in meaning to a query."""
