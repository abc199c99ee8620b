"""The rehearsal on this machine."""
