# The CPU engine.
