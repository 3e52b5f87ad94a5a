"""Comparisons of polystage with other servers. See README.md in this folder."""
