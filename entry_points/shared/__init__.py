"""What the user's machine, a host and a worker all read. Standard library only."""
