"""The served models of one ingress, admission and draining."""
