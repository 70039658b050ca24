"""PyTorch's own operator database, converted and compared with eager."""
