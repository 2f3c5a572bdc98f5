"""A training job as a schedule over one captured step: its stages, its transfers and their streams."""
