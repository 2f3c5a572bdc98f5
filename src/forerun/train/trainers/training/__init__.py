"""Trains the `training` family, and its baseline."""
