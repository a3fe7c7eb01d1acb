"""Stores, tables and arrays as validated partitions."""
