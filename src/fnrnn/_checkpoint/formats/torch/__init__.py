"""PyTorch's files: `torch.save`, TorchScript and plain pickles, read without PyTorch.

A mapped file goes into `reader`, and `Contents` come out. `inert_pickle` turns the pickle into
placeholders, and runs none of it. `objects` walks those to name the tensors, `tensors` finds their
bytes, and `script` reads a TorchScript module's settings from its source.
"""
