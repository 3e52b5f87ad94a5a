"""Fleets, memory estimates and the planner."""
