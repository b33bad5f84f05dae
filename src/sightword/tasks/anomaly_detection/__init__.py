"""Anomaly detection with a memory bank of normal patches: the task behind `Model.inspect`."""
