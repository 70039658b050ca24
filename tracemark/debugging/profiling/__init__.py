"""`profile`: where the time goes."""
