"""Which rows to read: windows, fields and samplers."""
