"""The saved fit and the ways to show it."""
