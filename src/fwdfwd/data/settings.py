"""The settings of the validation split, preprocessing and augmentation."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field

from fwdfwd.core.image_shape import ChannelAxis, ImageShape
from fwdfwd.core.strict import NonNegative, PositiveInt, StrictModel, UnitInterval
from fwdfwd.data.preprocessing.features import Scaling
from fwdfwd.data.readers.sources import locate_source

NGRAM_KEYS = {"ngrams", "subwords", "weighting"}
WORD2VEC_KEYS = {"dimensions", "window", "word2vec_epochs"}
DENSE_KEYS = {"scaling", "gamma", "select", "components", "bins", "noise"}
AUGMENTATION_KEYS = "warp", "shift", "flip", "cutout"
BinCount = Annotated[int, Field(ge=0, le=256)]


class DataSettings(StrictModel):
    """The keys that determine how raw rows become a network's inputs."""

    needs_labels: ClassVar[bool] = True

    validation: UnitInterval | str = 0.1
    scaling: Scaling = "centre"
    gamma: float = Field(1.0, gt=0, le=2)
    select: Annotated[int, Field(ge=0)] | Literal["auto"] = 0
    components: int = Field(0, ge=0)
    bins: BinCount | list[BinCount] = 0
    noise: NonNegative = 0.0
    warp: NonNegative = 0.0
    shift: UnitInterval = 0.0
    flip: bool | Literal["auto"] = False
    cutout: UnitInterval = 0.0
    channel_axis: ChannelAxis = "auto"

    vectors: str | None = None  # For text, "learned", "word2vec" or a file; or "columns".
    vocabulary: Annotated[PositiveInt, Field(lt=1 << 30)] = 1_000_000
    ngrams: Annotated[PositiveInt, Field(le=8)] = 2
    subwords: Annotated[int, Field(ge=0, le=16)] | Literal["auto"] = "auto"
    weighting: Literal["bayes", "idf", "none"] = "bayes"
    dimensions: Annotated[PositiveInt, Field(le=10_000)] = 300
    window: Annotated[PositiveInt, Field(le=10_000)] = 30
    word2vec_epochs: PositiveInt = 5

    @property
    def is_sparse(self) -> bool:
        """Whether the inputs are n-grams or sparse columns, so the first layer is an embedding."""
        return self.vectors in ("learned", "columns")

    @property
    def has_vector_file(self) -> bool:
        """Whether `vectors` is the path of pretrained word vectors."""
        return self.vectors not in (None, "learned", "columns", "word2vec")

    @property
    def bin_counts(self) -> list[int]:
        """The number of ramps for each of the first columns, once `bins` is resolved to a list."""
        return self.bins if isinstance(self.bins, list) else []

    def get_pixel_requirements(self) -> list[str]:
        """Return the settings that need the network's inputs to be the pixels of an image."""
        return []

    def get_augmentations(self) -> dict[str, Any]:
        """Return the enabled augmentations, as keyword arguments of `Augmentation`."""
        return {key: value for key in AUGMENTATION_KEYS if (value := getattr(self, key))}

    def get_image_requirements(self) -> list[str]:
        """Return the settings that need the raw rows to be images."""
        return [*self.get_pixel_requirements(), *self.get_augmentations()]

    def get_image_shape(self, shape: tuple[int, ...]) -> ImageShape | None:
        """Interpret a raw row's `shape` as an image, or return None if no setting needs one."""
        return ImageShape.infer(shape, self.channel_axis) if self.get_image_requirements() else None

    def get_paths(self) -> dict[str, str]:
        """Return the values of the settings that name a file or a data set."""
        values = {"validation": self.validation, "vectors": self.has_vector_file and self.vectors}
        return {key: value for key, value in values.items() if isinstance(value, str)}

    def with_absolute_paths(self) -> Self:
        """Return a copy that does not depend on the working directory."""
        return self.model_copy(
            update={key: locate_source(path) for key, path in self.get_paths().items()}
        )

    def get_encoder_keys(self) -> set[str]:
        """Return the settings that a fitted text encoder depends on."""
        if self.vectors == "columns":
            return {"vectors"}
        if not self.vectors:
            return set()
        keys_by_vectors = {"learned": NGRAM_KEYS, "word2vec": WORD2VEC_KEYS}
        return {"vectors", "vocabulary", *keys_by_vectors.get(self.vectors, ())}

    def get_inactive_settings(self) -> dict[str, str]:
        """Map each setting that the others make irrelevant to the reason."""
        unused = {"vectors", "vocabulary", *NGRAM_KEYS, *WORD2VEC_KEYS} - self.get_encoder_keys()
        if self.is_sparse:
            unused |= DENSE_KEYS
        inactive = dict.fromkeys(unused, self.input_description)
        if not self.needs_labels:
            inactive["select"] = "it chooses by the labels"
        for requirement in self.get_pixel_requirements():
            inactive |= dict.fromkeys(["select", "components"], f"{requirement} needs every pixel")
        if self.components or self.get_image_requirements():
            inactive["bins"] = "the inputs are not the columns of a table"
        if not self.get_image_requirements():
            inactive["channel_axis"] = "nothing else needs it"
        return inactive

    @property
    def input_description(self) -> str:
        """The reason why the settings of other kinds of input are inactive."""
        return f"vectors is {self.vectors!r}" if self.vectors else "the data is not text"
