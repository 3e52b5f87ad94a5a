"""The layers that families are assembled from."""
