"""Serving a speech model: voices, and a text on its way to sound."""
