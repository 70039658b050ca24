"""Says what each target runs, and which rewrites it needs."""
