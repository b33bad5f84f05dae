"""Building a `TrainingSet` from annotated images."""
