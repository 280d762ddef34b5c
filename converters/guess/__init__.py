"""Functions from samples of a source to the answers of its recipe. They raise where two readings remain."""
