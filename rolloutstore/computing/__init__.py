"""`add_columns`: runs a user's function over a store, and keeps its results."""
