"""Rewards: models, functions, and their weighted sum. Each gets text, never the policy's ids alone."""
