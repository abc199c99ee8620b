"""What a model makes of a whole file: its scores, or its answer to each row."""
