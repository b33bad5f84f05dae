"""One reader module for each label format.

A reader takes a `DatasetIndex`, and yields nothing if the files are not in its format.
"""
