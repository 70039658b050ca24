"""What the names that engines make up stand for, which explaining and profiling both need."""
