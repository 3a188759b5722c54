"""Results as tables and as BED, and the files that they go to."""
