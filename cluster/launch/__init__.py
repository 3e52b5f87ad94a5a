"""Starting a deployment, on Ray Serve or in the caller's process."""
