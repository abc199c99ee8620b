"""Checkpoints that survive any interruption."""
