"""Tensor and sequence parallelism.

Each rank holds plain tensors, and the collectives are written out, as in Megatron-LM. DTensor would add its dispatch to
every operation, and has trouble with lengths that do not divide, with tied weights, and with compiling changing shapes.
"""
