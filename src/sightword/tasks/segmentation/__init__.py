"""Semantic segmentation: the task behind `Model.segment`."""
