"""Recipes, batches and the one training loop, which knows no method by name."""
