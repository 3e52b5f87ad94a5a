"""Making videos, as jobs."""
