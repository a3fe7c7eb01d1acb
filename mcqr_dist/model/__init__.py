"""The problem to solve: the design, the row weights, the standardisation and the terms of the loss."""
