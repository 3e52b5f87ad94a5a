"""What ranks, the supervisor and ingresses say to each other."""
