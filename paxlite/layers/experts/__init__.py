"""A mixture of experts. `layer.py` puts the parts together.

Besides those of `paxlite.layers`, an array's name may end in:

    E  experts                 N  tokens                I  a product's inputs
    C  a token's choices       R  rows, one a choice    O  a product's outputs
"""
