"""Starts ranks, streams their events, and runs ablations."""
