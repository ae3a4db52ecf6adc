"""Tensor operations: a PyTorch reference for each, Triton kernels, and the choice between them.

Shape letters, here and in `modeling`:

    B  rows of a batch          T  new tokens in a row      L  tokens in a row, cached ones included
    N  tokens, flattened        H  hidden width             W  an MLP's inner width
    Q  query heads              G  key-value heads          D  head width
    E  experts in a group       K  experts picked for a token
"""
