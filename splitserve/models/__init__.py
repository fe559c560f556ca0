"""One folder for each model family, and `layers` for what they share."""
