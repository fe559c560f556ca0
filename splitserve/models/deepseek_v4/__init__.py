"""DeepSeek-V4.

One cached vector is both key and value, for all heads. Every layer attends to a sliding window of
those. Most layers also attend to compressed entries, each of which pools a group of tokens:

- Compressed sparse attention (CSA) pools 4 tokens, and reads the entries that an indexer selects.
- Heavily compressed attention (HCA) pools 128 tokens, and reads all the entries.

The residual is several streams wide, and is mixed by manifold-constrained hyper-connections (mHC).
"""
