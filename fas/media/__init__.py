"""Stills, videos and streams, as a viewer shows them. Nothing here imports torch."""
