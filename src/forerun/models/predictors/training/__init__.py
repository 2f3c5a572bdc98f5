"""The `training` family: a whole optimiser step of a job, from the costed kernels of one pass."""
