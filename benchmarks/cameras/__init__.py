"""The data and the trials of the suite `cameras`."""
