"""The content of a report, independent of its HTML layout."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from matplotlib.figure import Figure

from fwdfwd.reports.inspection import NotApplicable


@dataclass
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[object]]


@dataclass
class Card:
    """A figure or a table, with a title and a caption."""

    title: str
    caption: str
    body: Figure | Table
    is_wide: bool = False
    is_collapsed: bool = False


@dataclass
class Section:
    """A titled group of cards. `metrics` are formatted values by name, shown above them."""

    title: str
    metrics: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    cards: list[Card] = field(default_factory=list)

    def add_card(
        self,
        title: str,
        caption: str,
        create_body: Callable[[], Figure | Table],
        is_wide: bool = False,
        is_collapsed: bool = False,
    ) -> None:
        """Add a card, unless `create_body` raises `NotApplicable`."""
        with contextlib.suppress(NotApplicable):
            self.cards.append(Card(title, caption, create_body(), is_wide, is_collapsed))
