"""A ranker fitted to a target's records. Fitting needs LightGBM; ranking needs NumPy alone."""
