"""The search for the fastest model within a loss of accuracy."""
