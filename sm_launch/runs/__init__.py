"""What is stored of a run on this machine."""
