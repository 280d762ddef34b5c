"""The run of a conversion."""
