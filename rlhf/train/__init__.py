"""One update step, one supervised loop and one online loop."""
