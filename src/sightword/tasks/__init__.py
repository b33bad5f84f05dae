"""The prediction tasks of a model. No task depends on which method it uses."""
