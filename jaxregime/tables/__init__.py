"""The labelled level: pandas in, pandas out, in float64."""
