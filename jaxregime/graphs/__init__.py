"""Directed acyclic graphs as arrays, and searches over local scores. `adjacency[i, j]` is the edge i -> j."""
