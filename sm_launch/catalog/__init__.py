"""Facts as data: images, prices and the shapes of models."""
