"""Processes, run folders, checkpoints and progress."""
