"""Fitting: one loop, its EM and gradient steps, starts, selection and batches."""
