"""--dry_run and --max_memory: a run's memory, from the model's config alone."""
