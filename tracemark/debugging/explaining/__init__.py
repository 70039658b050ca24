"""`explain`: from a node, a kernel or an error to the source, and back."""
