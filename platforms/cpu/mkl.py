"""Working around a race in the library behind torch's sines and exponentials on x86."""

import torch

_FUNCTIONS = (torch.cos, torch.erf, torch.exp, torch.log, torch.sin, torch.sqrt, torch.tanh)


def warm_up_mkl() -> None:
    """Call each function once on one thread.

    If several make its first call together, one of them may get results that are good to only four digits.
    See https://github.com/pytorch/pytorch/issues/188792.
    """
    for dtype in (torch.float32, torch.float64):
        for function in _FUNCTIONS:
            function(torch.ones(1, dtype=dtype))
