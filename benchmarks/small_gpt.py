"""The usual baseline on a CPU: a GPT with the sizes and rates of nanoGPT's CPU example."""

import math
import time

import torch
import torch.nn.functional as F
from torch import nn

DEPTH = 4
WIDTH = 128
HEAD_COUNT = 4
CONTEXT_LENGTH = 64
BATCH_SIZE = 12
STEP_COUNT = 2000
WARMUP_STEPS = 100


class GptBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH, bias=False) for _ in range(2))
        self.attention_input = make_linear(WIDTH, 3 * WIDTH)
        self.attention_output = make_linear(WIDTH, WIDTH, is_output=True)
        self.expansion = make_linear(WIDTH, 4 * WIDTH)
        self.contraction = make_linear(4 * WIDTH, WIDTH, is_output=True)

    def forward(self, stream):
        projections = self.attention_input(self.norms[0](stream)).chunk(3, 2)
        heads = [part.unflatten(2, (HEAD_COUNT, -1)).transpose(1, 2) for part in projections]
        attended = F.scaled_dot_product_attention(*heads, is_causal=True)
        stream = stream + self.attention_output(attended.transpose(1, 2).flatten(2))
        return stream + self.contraction(F.gelu(self.expansion(self.norms[1](stream))))


class SmallGpt(nn.Module):
    def __init__(self, vocabulary_size):
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(vocabulary_size, WIDTH))
        self.positions = nn.Parameter(0.02 * torch.randn(CONTEXT_LENGTH, WIDTH))
        self.blocks = nn.Sequential(*(GptBlock() for _ in range(DEPTH)))
        self.norm = nn.LayerNorm(WIDTH, bias=False)

    def forward(self, tokens):
        stream = F.embedding(tokens, self.tokens) + self.positions[: tokens.shape[1]]
        return F.linear(self.norm(self.blocks(stream)), self.tokens)

    def compute_loss(self, windows, reduction="mean"):
        logits = self(windows[:, :-1]).flatten(0, 1)
        return F.cross_entropy(logits, windows[:, 1:].flatten(), reduction=reduction)


def make_linear(input_size, output_size, is_output=False):
    linear = nn.Linear(input_size, output_size, bias=False)
    nn.init.normal_(linear.weight, std=0.02 / math.sqrt(2 * DEPTH) if is_output else 0.02)
    return linear


def compute_rate_factor(step):
    if step < WARMUP_STEPS:
        return (step + 1) / WARMUP_STEPS
    return 0.55 + 0.45 * math.cos(math.pi * (step - WARMUP_STEPS) / (STEP_COUNT - WARMUP_STEPS))


def train_small_gpt(text, seed):
    """Train on nine tenths of `text`. Return the loss on the rest, and the training seconds."""
    torch.manual_seed(seed)
    alphabet, tokens = torch.tensor(list(map(ord, text))).unique(return_inverse=True)
    train, test = tokens.tensor_split([int(0.9 * len(tokens))])
    windows = train.unfold(0, CONTEXT_LENGTH + 1, 1)
    model = SmallGpt(len(alphabet))
    matrices = [parameter for parameter in model.parameters() if parameter.ndim == 2]
    scales = [parameter for parameter in model.parameters() if parameter.ndim == 1]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": scales, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, 1e-3, (0.9, 0.99))
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, compute_rate_factor)
    start_time = time.perf_counter()
    for _ in range(STEP_COUNT):
        model.compute_loss(windows[torch.randint(len(windows), [BATCH_SIZE])]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    seconds = time.perf_counter() - start_time
    with torch.no_grad():
        batches = test.unfold(0, CONTEXT_LENGTH + 1, CONTEXT_LENGTH).split(64)
        losses = torch.cat([model.compute_loss(batch, "none") for batch in batches])
    return float(losses.mean()), seconds
