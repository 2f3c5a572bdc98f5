"""The benchmark: tasks, metrics, entries and the leaderboard."""
