"""From a graph to a list of ops, with no device at hand. It knows no layer and no training setting.

values     the tensors that flow through a network, and its variables
layout     pads channels, and places the variables in the flat buffers
emitter    symbolic tensors and ops, and what nodes write them to
exporter   what nodes write their ONNX form to
node       what every kind of node offers
graph      the values, variables and nodes that a list of layers stands for
fusion     rewrites the nodes so that fewer passes go over memory
backward   orders the backward pass, and places sums of gradients and derivatives
arena      lets tensors whose lives do not overlap share memory
task       what tells one of a network's programs from another
program    orders a whole step: gather, forward, loss, backward, update
"""
