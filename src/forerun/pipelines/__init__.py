"""The power and yield of a data pipeline: sensors, links and stages that process and filter samples."""
