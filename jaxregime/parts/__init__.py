"""The parts that a model is composed of, and the series that they read."""
