"""Rewrites of a transformer's residual stream that leave its results as they are, and make it fit int8."""
