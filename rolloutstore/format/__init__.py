"""The bytes on disk. docs/format.md is the specification."""
