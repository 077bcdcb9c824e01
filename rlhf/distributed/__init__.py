"""Several processes as one job: Accelerate, and the exchanges between them."""
