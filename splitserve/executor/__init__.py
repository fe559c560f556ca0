"""Runs the engine's steps on the ranks of a replica, with torch.

`ReplicaExecutor` sends each step to every `Rank`. A rank's `ModelRunner` turns the step's chunks
into tensors, runs the model or replays a graph of it, and samples.
"""
