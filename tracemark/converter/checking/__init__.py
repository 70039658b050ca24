"""Checks what is about to be saved against eager PyTorch."""
