"""One reader a format. Each lists entries, and reads no tensor data."""
