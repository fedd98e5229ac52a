"""ONNX's files.

A mapped file goes into `reader`, and `Contents` come out, with a layer for each RNN, GRU or LSTM
node (`nodes`). `tensors` parses the file and leaves its weights on disk, `graph` says where each
value is defined, and `constants` computes what lies between a weight and its node. `flow` and
`states` read a node's layout and initial state off the graph. `writer` goes the other way.
"""
