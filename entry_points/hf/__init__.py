"""The built-in trainer. This file imports nothing, so that the user's machine can read `releases` without torch."""
