"""The 16-64-32-32-5 network that hls4ml's papers tag jets with. Load your trained weights: they decide the LUTs.

forerun predict examples/jet_tagger.py:build --device xcu250 --precision 'fixed<8,3>' --reuse 4
"""

import torch
from torch import nn


def build():
    torch.manual_seed(0)
    hidden = [nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(32, 5)), torch.zeros(1, 16)
