"""Adapters between clients' schemas and the tasks' own inputs and outputs."""
