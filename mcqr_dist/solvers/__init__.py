"""Minimising the loss of a `Problem`. Each solver stands beside the pass that it asks for."""
