"""The model's arithmetic, behind one interface, with a folder for each backend.

A backend has three parts. `Backend` needs no torch: it states what memory the backend takes, and
opens it. `Kernels` are its operations. `Runtime` is how it allocates, captures graphs and samples.
No code outside this package asks which backend it has. Weight formats are in `formats`.
"""
