"""What a host's supervisor is made of: its commands, its peers, its processes and its log."""
