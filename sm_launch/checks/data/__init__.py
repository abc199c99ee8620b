"""Checks of the built-in trainer's data, made with the trainer's own readers."""
