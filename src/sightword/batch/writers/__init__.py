"""The outputs of a batch: results files, output directories, and directories of labels."""
