"""The routes of each task, and of batches."""
