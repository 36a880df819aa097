"""The device, and the sizes that are measured. With TINY=1 they are small, to try the suites."""

import os

import torch

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
TINY = os.environ.get("TINY") == "1"

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
HEADLINE = 5000 if TINY else 151_936
WIDTHS = [HEADLINE] if TINY else [32_000, HEADLINE, 262_144]
DECODING_ROWS = [8] if TINY else [1, 8, 64]
TRAINING_ROWS = 96 if TINY else 8192 if GPU else 2048
CHECKED_ROWS = 8
