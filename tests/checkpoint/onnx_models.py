"""Small ONNX models, with input size 11 and hidden size 13."""

import io

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper

from tests.checkpoint.models import quietly, to_bytes

OPSETS = [helper.make_opsetid("", 18), helper.make_opsetid("local", 1)]


def declare(name):
    return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)


def draw_weights(op, directions=1):
    rng, rows = np.random.default_rng(1), {"RNN": 1, "GRU": 3, "LSTM": 4}[op] * 13
    shapes = {"W": (rows, 11), "R": (rows, 13), "B": (2 * rows,)}
    return {k: rng.uniform(-0.3, 0.3, (directions, *s)).astype("f") for k, s in shapes.items()}


def model_of(nodes, constants, functions=()):
    tensors = [numpy_helper.from_array(np.asarray(v), name) for name, v in constants.items()]
    graph = helper.make_graph(nodes, "test", [declare("X")], [declare("Y")], tensors)
    return helper.make_model(graph, opset_imports=OPSETS, functions=functions, ir_version=9)


def recurrent(op, inputs="XWRB", **attributes):
    return helper.make_node(op, list(inputs), ["Y"], hidden_size=13, **attributes)


def exported(module, *inputs, **options):
    """PyTorch's export, as an open file."""
    with quietly():
        if not options.get("dynamo", True):
            return io.BytesIO(to_bytes(torch.onnx.export, module, inputs, **options))
        program = torch.onnx.export(module.eval(), inputs, verbose=False, **options)
    return io.BytesIO(program.model_proto.SerializeToString())
