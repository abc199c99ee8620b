"""Checks that no credential leaves this machine by mistake."""
