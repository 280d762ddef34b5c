"""Compressed, crash-safe rollout datasets that read into torch at memory-map speed."""
