"""Join each task's values with the metrics that it wrote."""
