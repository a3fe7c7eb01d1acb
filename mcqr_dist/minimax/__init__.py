"""The minimax risk classifier."""
