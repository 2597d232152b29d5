"""A model: preprocessing, a network and a task, with prediction, evaluation and calibration."""
