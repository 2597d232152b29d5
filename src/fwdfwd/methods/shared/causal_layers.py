"""The settings and the builders of causal blocks, for text and for time series."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator
from torch import nn

from fwdfwd.core.strict import PositiveInt, UnitInterval
from fwdfwd.data.dataset import Split
from fwdfwd.data.settings import AUGMENTATION_KEYS, DENSE_KEYS
from fwdfwd.errors import SettingsError
from fwdfwd.methods.base import Method
from fwdfwd.methods.settings import Settings
from fwdfwd.methods.shared.dense_layers import check_weight_count
from fwdfwd.methods.step_state import Progress
from fwdfwd.nn.causal import CausalBlock, SeriesEmbedding
from fwdfwd.nn.language import TokenLayer
from fwdfwd.nn.local_sequential import DEFAULT_HEAD
from fwdfwd.nn.token_features import NgramEmbedding
from fwdfwd.nn.token_heads import TOKEN_HEADS, TokenHead

CAUSAL_KEYS = "context_length", "attention_span", "attention_heads", "expansion", "dropout"
NGRAM_KEYS = "ngram_orders", "ngram_dropout", "ngram_reset_steps"
LANGUAGE_KEYS = "tokenizer", "epoch_tokens", "ngram_rows", *NGRAM_KEYS
BYTES_PER_NGRAM_ROW = 16
AUTO_NGRAM_ROWS = range(1 << 10, 1 << 17)
MAX_VOCABULARY = 1 << 16  # Evaluation holds every token's score at each position of a window.
NgramOrder = Annotated[int, Field(ge=2, le=16)]


class CausalSettings(Settings):
    blocks: str | None = None
    head: str = DEFAULT_HEAD
    context_length: Annotated[PositiveInt, Field(le=1 << 16)] = 64
    attention_span: Annotated[PositiveInt, Field(le=1 << 12)] = 64
    attention_heads: PositiveInt = 2
    expansion: Annotated[PositiveInt, Field(le=16)] = 2
    dropout: UnitInterval = 0.0

    tokenizer: Literal["characters", "subwords"] | None = None
    epoch_tokens: PositiveInt = 1_000_000
    ngram_orders: list[NgramOrder] = Field([2, 4, 3, 6], min_length=1)
    ngram_rows: Annotated[int, Field(ge=0, le=1 << 24)] | Literal["auto"] = "auto"
    ngram_reset_steps: PositiveInt | Literal["auto"] = "auto"
    ngram_dropout: UnitInterval = 0.0

    @model_validator(mode="after")
    def _check_causal_settings(self) -> Self:
        if self.is_causal and len(set(self.widths)) > 1:
            raise ValueError(f"Causal blocks need equal widths, got {self.widths}.")
        if not self.tokenizer:
            if self.head == "goodness":
                raise ValueError("head=goodness is for language models, such as the recipe lm.")
        elif not self.is_causal:
            raise ValueError("A language model needs blocks=causal.")
        elif self.head not in TOKEN_HEADS:
            raise ValueError(f"A language model's head is linear or goodness, not {self.head}.")
        elif not 2 <= self.vocabulary <= MAX_VOCABULARY:
            raise ValueError(f"vocabulary must be from 2 to {MAX_VOCABULARY:,} with a tokenizer.")
        return self

    @property
    def is_causal(self) -> bool:
        return self.blocks == "causal"

    @property
    def is_language_model(self) -> bool:
        return self.tokenizer is not None

    def check_data(self, train: Split) -> None:
        if self.is_causal and self.auto:
            raise SettingsError(f"{min(self.auto)} cannot be auto with causal blocks.")
        is_series = train.form == "numbers" and len(train.x.shape) <= 3
        if self.is_causal and not (self.tokenizer or is_series):
            raise SettingsError(
                "Causal blocks classify arrays of shape (rows, steps, channels) or (rows, steps), "
                f"but this is {train.form} of shape {train.x.shape}."
            )

    def resolve_for_data(self, train: Split) -> dict[str, Any]:
        if not (self.tokenizer and self.ngram_rows == "auto"):
            return {}
        row_count = min(len(train), self.epochs * self.epoch_tokens) // BYTES_PER_NGRAM_ROW
        return {"ngram_rows": min(max(row_count, AUTO_NGRAM_ROWS.start), AUTO_NGRAM_ROWS.stop)}

    def get_inactive_settings(self) -> dict[str, str]:
        inactive = super().get_inactive_settings()
        if not self.tokenizer:
            inactive |= dict.fromkeys(LANGUAGE_KEYS, "this is not a language model")
        else:
            del inactive["vocabulary"], inactive["embedding_learning_rate"]
            keys = [*DENSE_KEYS, *AUGMENTATION_KEYS, "class_weight", "target_bins", "keep_best"]
            inactive |= dict.fromkeys(keys, "this is a language model")
            if not self.ngram_rows:
                keys = [*NGRAM_KEYS, "embedding_learning_rate"]
                inactive |= dict.fromkeys(keys, "ngram_rows is 0")
        if not self.is_causal:
            inactive |= dict.fromkeys(CAUSAL_KEYS, "blocks is not causal")
        return inactive


class NgramMethod(Method):
    """Clears a language model's n-gram tables before each pass, and decays their rate over it.

    A table that has seen a text gives away its next tokens, and the blocks would learn to trust
    it more than it deserves on new text. The passes are counted back from the run's end.
    """

    settings: CausalSettings

    def start_step(self, progress: Progress) -> None:
        super().start_step(progress)
        if not self.settings.is_language_model:
            return
        reset_steps = self.settings.ngram_reset_steps
        pass_steps = progress.steps if reset_steps == "auto" else min(reset_steps, progress.steps)
        remaining_steps = 1 + (progress.steps - progress.step - 1) % pass_steps
        rate = self.settings.embedding_learning_rate * (remaining_steps / pass_steps) ** 0.5
        for layer, optimizer in zip(self.network.layers, self.optimizers, strict=False):
            optimizer.table_rate = rate
            if isinstance(layer, TokenLayer) and layer.ngrams and remaining_steps == pass_steps:
                nn.init.zeros_(layer.ngrams.table)


def build_causal_block(settings: CausalSettings) -> CausalBlock:
    """Return one block, after checking that all of them together are of a feasible size."""
    width = settings.widths[0]
    check_weight_count([width] * (settings.depth + 1), 4 + 2 * settings.expansion)
    return CausalBlock(
        width,
        min(settings.attention_span, settings.context_length),
        settings.attention_heads,
        settings.expansion,
        settings.dropout,
    )


def build_series_blocks(
    settings: CausalSettings, step_count: int, channel_count: int
) -> list[nn.Module]:
    """Return blocks for time series. Steps are grouped, to make `context_length` positions."""
    blocks: list[nn.Module] = [build_causal_block(settings) for _ in settings.widths]
    stride = -(-step_count // settings.context_length)
    blocks[0] = nn.Sequential(SeriesEmbedding(channel_count, settings.widths[0], stride), blocks[0])
    return blocks


def build_token_head(settings: CausalSettings, vocabulary_size: int) -> TokenHead:
    """Return the head that the setting `head` names."""
    return TOKEN_HEADS[settings.head](settings.widths[0], vocabulary_size)


def build_token_layers(
    settings: CausalSettings, vocabulary_size: int, has_heads: bool
) -> Iterator[TokenLayer]:
    """Yield the layers of a language model. Those beyond `ngram_orders` have no table."""
    for index, width in enumerate(settings.widths):
        block = build_causal_block(settings)
        ngrams = None
        if settings.ngram_rows and index < len(settings.ngram_orders):
            order = settings.ngram_orders[index]
            row_count = min(int(settings.ngram_rows), 2 * vocabulary_size**order)
            ngrams = NgramEmbedding(order, row_count, width, settings.ngram_dropout)
        head = build_token_head(settings, vocabulary_size) if has_heads else None
        yield TokenLayer(block, vocabulary_size, settings.context_length, ngrams, head)
