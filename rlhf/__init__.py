"""Align a small causal language model to preferences."""
