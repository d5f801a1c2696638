"""Learners, and the loops that run them."""
