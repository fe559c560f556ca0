"""Runs steps on the ranks of a replica, with torch."""
