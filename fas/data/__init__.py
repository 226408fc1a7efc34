"""Data sets: manifests, layouts, preparation, the identity of samples, and splits."""
