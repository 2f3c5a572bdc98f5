"""The HTTP service and its web page: a thin layer over `forerun.api`, which runs in worker processes."""
