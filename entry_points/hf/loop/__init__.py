"""The Hugging Face Trainer with our batches, loss, optimizer and checkpoints."""
