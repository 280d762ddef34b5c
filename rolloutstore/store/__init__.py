"""Stores, episodes and every way to change them."""
