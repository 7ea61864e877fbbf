"""matplotlib figures. They need the `plots` extra, and are imported on demand."""
