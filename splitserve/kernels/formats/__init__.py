"""Weight formats: how a matrix is stored in a checkpoint, cut into shards and counted.

To add one, subclass `WeightFormat` in a module of its own, give it a matrix class, and list it in
`registry`. Then teach each backend's `pack` to multiply by it. The planner, the checkpoint reader
and the models need no change. Only the modules named for a matrix import torch.
"""
