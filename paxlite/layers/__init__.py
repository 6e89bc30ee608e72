"""Flax Linen layers. `Pipeline` and `Repeat` wrap any module; the rest make up a decoder.

An array's name ends in its shape:

    B  rows of the batch       D  model width           N  query heads
    T  positions               F  feed-forward width    K  key/value heads
    V  vocabulary              H  width of one head     G  query heads for each key/value head
    S  stages                  M  microbatches
"""

from paxlite.layers.attention import Attention
from paxlite.layers.block import DecoderBlock
from paxlite.layers.experts.layer import Experts
from paxlite.layers.feed_forward import FeedForward
from paxlite.layers.latent_attention import LatentAttention
from paxlite.layers.pipeline import Pipeline
from paxlite.layers.positions import Rotary
from paxlite.layers.repeat import Repeat

__all__ = [
    "Attention",
    "DecoderBlock",
    "Experts",
    "FeedForward",
    "LatentAttention",
    "Pipeline",
    "Repeat",
    "Rotary",
]
