"""Weight formats: how a matrix is stored in a checkpoint, cut into shards and counted.

Each quantised format has two modules. `fp8.py`, say, needs no torch and tells the planner and the
checkpoint reader its shapes and sizes. `fp8_matrix.py` holds the tensors. docs/extending.md lists
the steps to add a format.
"""
