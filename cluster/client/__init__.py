"""Sending work to ranks, and sending it again when they fail."""
