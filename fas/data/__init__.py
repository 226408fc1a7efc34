"""From manifests and recordings to balanced batches of face crops."""
