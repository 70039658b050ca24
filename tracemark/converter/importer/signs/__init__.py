"""Proves that a model's results do not depend on the signs of singular vectors and eigenvectors.

Each such vector is defined only up to its sign, and eager's choice is an accident of LAPACK's iteration. So a model
converts only if the signs cancel, as they do in `U @ Vh`.
"""
