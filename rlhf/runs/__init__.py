"""A job in its folder: what identifies it, its logs and checkpoints, and what is known of its model."""
