"""The suites of speed.py. Each takes the parsed arguments, and runs in a temporary directory."""
