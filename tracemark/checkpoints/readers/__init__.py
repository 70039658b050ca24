"""A reader for each format of checkpoint. Each lists entries, and reads no tensor data."""
