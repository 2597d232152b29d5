"""The trainer that the command, the functions and the estimator share, and its set-up."""
