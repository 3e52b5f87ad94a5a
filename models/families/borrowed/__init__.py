"""Architectures that polystage has no family for, run through transformers' own classes."""
