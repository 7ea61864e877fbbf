"""The one model class, with inference, simulation and forecasts on it."""
