"""The state folder: work that outlives its request, and the server."""
