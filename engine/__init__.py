"""What a stage does: scheduling, caching, running and sampling."""
