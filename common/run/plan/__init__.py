"""--dry_run: a run's memory, from the model's config alone."""
