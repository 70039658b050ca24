"""`compare`: the first op of an artifact that makes an error."""
