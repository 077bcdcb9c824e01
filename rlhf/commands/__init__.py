"""A function for each command, from settings to objects to a loop to a folder, and the parts that they share."""
