"""These tests run the kernels on a GPU if there is one, and otherwise in Triton's interpreter."""

import os

import torch

# Triton reads this when it is first imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
