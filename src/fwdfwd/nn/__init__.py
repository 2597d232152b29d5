"""Layers, networks, goodness, losses and negatives, as ordinary PyTorch."""

from fwdfwd.core.image_shape import ImageShape
from fwdfwd.kernels.sparse_rows import SparseRows
from fwdfwd.nn.activations import ACTIVATIONS, student_t
from fwdfwd.nn.black_box import BlackBoxTransform
from fwdfwd.nn.blocks import Block
from fwdfwd.nn.components import in_numpy
from fwdfwd.nn.conv import CompetingConv, Conv, LabelConv, LinearConv
from fwdfwd.nn.goodness import mean_square, unit_length, unit_rms
from fwdfwd.nn.layers import Dense, LabelDense, Layer
from fwdfwd.nn.local_sequential import LocalSequential
from fwdfwd.nn.losses import pairwise_loss, soft_pairwise_loss, threshold_loss
from fwdfwd.nn.negatives import hard_negatives, hybrid_negatives, random_negatives, self_contrast
from fwdfwd.nn.networks import BackpropNetwork, EveryLayerNetwork, Network, ReadoutNetwork
from fwdfwd.nn.recurrent import RecurrentDense, RecurrentNetwork
from fwdfwd.nn.two_pass import TwoPassNetwork

__all__ = [
    "ACTIVATIONS",
    "BackpropNetwork",
    "BlackBoxTransform",
    "Block",
    "CompetingConv",
    "Conv",
    "Dense",
    "EveryLayerNetwork",
    "ImageShape",
    "LabelConv",
    "LabelDense",
    "Layer",
    "LinearConv",
    "LocalSequential",
    "Network",
    "ReadoutNetwork",
    "RecurrentDense",
    "RecurrentNetwork",
    "SparseRows",
    "TwoPassNetwork",
    "hard_negatives",
    "hybrid_negatives",
    "in_numpy",
    "mean_square",
    "pairwise_loss",
    "random_negatives",
    "self_contrast",
    "soft_pairwise_loss",
    "student_t",
    "threshold_loss",
    "unit_length",
    "unit_rms",
]
