"""How a row depends on its regime: a file per family."""
