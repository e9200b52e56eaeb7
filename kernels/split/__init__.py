"""One model over several devices or hosts, a range of layers on each."""
