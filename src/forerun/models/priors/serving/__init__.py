"""A serving engine under load: its requests, its iterations and their times."""
