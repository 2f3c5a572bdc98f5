"""Predicts a server under load. Another predictor costs its kernels, and this one queues and corrects them."""
