"""Feature extraction: which window of an image is encoded, at what scale, and in which tiles."""
