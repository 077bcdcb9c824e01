"""The wiring: each stage turns its settings into data, models, a loop and a folder of results."""
