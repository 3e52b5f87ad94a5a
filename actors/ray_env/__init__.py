"""Starting or joining Ray, and asking about its nodes."""
