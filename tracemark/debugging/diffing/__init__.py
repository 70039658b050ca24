"""`diff`: what changed between two artifacts."""
