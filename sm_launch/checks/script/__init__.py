"""Checks of a user's script and its source folder."""
