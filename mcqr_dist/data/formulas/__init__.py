"""Formulas: which columns make X and Y, and how."""
