"""The planner: fleets, memory estimates, parallel sizes and device placement."""
