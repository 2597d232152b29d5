"""The scikit-learn estimators. They train as `fwdfwd.train` does, but in memory."""
