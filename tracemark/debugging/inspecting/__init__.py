"""`inspect`: what an artifact holds."""
