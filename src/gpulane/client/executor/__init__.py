"""`gpulane.Executor`: Python calls on workers, each of which is an ordinary job."""
