"""Exact recursions over regimes and ages, in O(T (K**2 + K D)) for D ages."""
