"""Process groups, collectives and the expert exchange."""
