"""Rules that turn what TensorRT lacks into what it has, and refuse the rest."""
