"""Ray actors: one rank of a stage, groups of ranks, and the messages between them."""
