"""Errors, the request context and queueing, which every layer uses."""
