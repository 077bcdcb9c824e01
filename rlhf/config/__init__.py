"""Settings. Nothing here imports torch, so that `--help` and a mistyped setting answer at once."""
