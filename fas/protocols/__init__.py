"""Benchmarks: their folds, their runs and their tables."""
