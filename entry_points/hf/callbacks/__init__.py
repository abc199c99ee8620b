"""What watches the training loop, and may end it."""
