"""The lock that keeps threads from tracing at once."""

import threading

TRACING = threading.RLock()
"""While torch traces, it changes `nn.Module`, built-in functions and its own flags for the whole process.

So this is held to trace, and also to run a user's module, whose calls would land in another thread's trace.
"""
