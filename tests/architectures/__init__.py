"""Many architectures, tiny and with random weights, converted with dynamic sizes."""
