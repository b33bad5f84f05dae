"""Open-set classification of regions: the task behind `Model.name`."""
