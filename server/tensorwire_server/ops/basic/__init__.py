"""The small ops that join the others in a pipeline."""
