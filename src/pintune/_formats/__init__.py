"""Users' data as they wrote it: files, their cells, and the samples and pins made from them.

Nothing here imports torch.
"""
