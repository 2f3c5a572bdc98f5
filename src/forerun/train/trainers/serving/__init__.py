"""Trains and calibrates the `serving` family."""
