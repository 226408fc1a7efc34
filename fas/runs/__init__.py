"""A stored run, and all that uses one. Nothing here imports the trainer."""
