"""The one training loop, and the run folder that it writes. It knows no method by name."""
