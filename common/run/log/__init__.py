"""The console, the log files and the model card."""
