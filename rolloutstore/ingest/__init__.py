"""The run of a conversion: the survey, the columns, the plan, writing and resuming. `converters/` reads the files."""
