"""Scaled dot-product attention as a problem, and the ways to run it."""
