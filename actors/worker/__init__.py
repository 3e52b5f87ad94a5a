"""One rank: its Ray actor, and the thread that runs its engine."""
