"""The sums over partitions that the solver and inference ask for."""
