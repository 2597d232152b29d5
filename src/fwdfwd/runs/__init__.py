"""Run directories: their files, atomic updates to them, and the public `Run`."""
