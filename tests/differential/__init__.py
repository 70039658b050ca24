"""Generated modules, converted and compared with eager PyTorch."""
