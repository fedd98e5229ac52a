"""Keras's files: `.keras`, `.h5` and `.weights.h5`, read without Keras.

A mapped file goes into `reader`, and `Contents` come out, with each recurrent layer in PyTorch's
layout. `hdf5` lists the datasets and `config` the layers of the model's configuration. `layers`
joins a layer's directions, and `cells` converts the weights and the settings of each.
"""
