"""Reads a part as its recipe says. Nothing here infers anything."""
