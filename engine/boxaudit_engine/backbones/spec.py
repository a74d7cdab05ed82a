"""Everything that decides the feature maps. A model stores it, since its heads work only on the maps they learned."""

from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from marshmallow import Schema, ValidationError, fields, validate

from boxaudit_core.errors import ModelError
from boxaudit_core.runtime.hashing import digest_of

# The three feature maps, at strides 16, 8 and 4.
LEVELS = ("coarse", "middle", "fine")


class HubWeights(NamedTuple):
    """Pretrained weights on the Hugging Face Hub, pinned to a commit."""

    repository: str
    revision: str


DINOV2_SMALL = HubWeights("facebook/dinov2-small", "ed25f3a31f01632728cabb09d1542f84ab7b0056")
RESNET_18 = HubWeights("timm/resnet18.a1_in1k", "491b427b45c94c7fb0e78b5474cc919aff584bbf")
_DINOV2_DEPTH = 12
_DINOV2_WIDTH = 384
_RESNET_WIDTHS = {"coarse": 256, "middle": 128, "fine": 64}


@dataclass(frozen=True)
class BackboneSpec:
    """Which pretrained networks make the feature maps, and how.

    Attributes:
        version: Of the code in this package: the canvas, resizing, normalisation and the ResNet stages used.
            A change to any of them needs a new version, because models, maps and converted networks are kept on disk.
        dinov2: The DINOv2 whose patch tokens go into the coarse map.
        resnet: The ResNet whose stages go into all three maps.
        dinov2_layers: The transformer layers, counted from 1, whose tokens are concatenated.
        coarse_channels: How many principal components of the coarse map are kept. Likewise for the other two.
        tile_cells: DINOv2 sees a canvas of more cells than this in tiles, since attention takes quadratic time.
    """

    version: int
    dinov2: HubWeights
    resnet: HubWeights
    dinov2_layers: tuple[int, ...]
    coarse_channels: int
    middle_channels: int
    fine_channels: int
    tile_cells: int

    @property
    def channels(self) -> dict[str, int]:
        """Of each level, after the projection."""
        return {"coarse": self.coarse_channels, "middle": self.middle_channels, "fine": self.fine_channels}

    @property
    def raw_channels(self) -> dict[str, int]:
        """Of each level, before the projection."""
        token_channels = _DINOV2_WIDTH * len(self.dinov2_layers)
        return _RESNET_WIDTHS | {"coarse": token_channels + _RESNET_WIDTHS["coarse"]}

    def cache_key(self, precision: str) -> str:
        """A short hash that changes whenever the maps would."""
        parts = [self.version, tuple(self.dinov2), tuple(self.resnet), self.dinov2_layers, self.channels, precision]
        # Caches hold maps of format 1's tile size under a key that does not name it.
        if self.tile_cells != FORMAT_1.tile_cells:
            parts.append(self.tile_cells)
        return digest_of(*parts)[:12]

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {
            "dinov2": self.dinov2._asdict(),
            "resnet": self.resnet._asdict(),
            "dinov2_layers": list(self.dinov2_layers),
        }

    @classmethod
    def from_json(cls, document: Any) -> "BackboneSpec":
        """Read what `to_json` wrote. Raises ModelError if it is malformed, or if this release cannot run it."""
        # The version is checked first, because another version may have other fields.
        version = document.get("version") if isinstance(document, dict) else None
        if isinstance(version, int) and version != FORMAT_1.version:
            raise _unsupported(f"version {version} of the backbones", f"version {FORMAT_1.version}")
        try:
            values = _SpecSchema().load(document)
        except ValidationError as error:
            raise ModelError(f"The model's description of its backbones is damaged: {error}") from error
        values["dinov2"] = HubWeights(**values["dinov2"])
        values["resnet"] = HubWeights(**values["resnet"])
        values["dinov2_layers"] = tuple(values["dinov2_layers"])
        spec = cls(**values)
        _require_runnable(spec)
        return spec


# The backbones of every model whose model.json names none. Those models depend on these values: never edit them.
FORMAT_1 = BackboneSpec(
    version=1,
    dinov2=DINOV2_SMALL,
    resnet=RESNET_18,
    dinov2_layers=(8, 12),
    coarse_channels=320,
    middle_channels=64,
    fine_channels=24,
    tile_cells=1200,
)

# The backbones of new fits. To change them, give this a spec of its own.
DEFAULT = FORMAT_1


def _require_runnable(spec: BackboneSpec) -> None:
    # Only known weights are accepted, so that a model folder cannot choose what is downloaded.
    for wanted, supported in ((spec.dinov2, DINOV2_SMALL), (spec.resnet, RESNET_18)):
        if wanted != supported:
            raise _unsupported("@".join(wanted), "@".join(supported))
    deepest = max(spec.dinov2_layers)
    if deepest > _DINOV2_DEPTH:
        raise _unsupported(f"layer {deepest} of DINOv2", f"layers 1 to {_DINOV2_DEPTH}")
    for level in LEVELS:
        if spec.channels[level] > spec.raw_channels[level]:
            raise _unsupported(f"{spec.channels[level]} {level} channels", f"up to {spec.raw_channels[level]}")


def _unsupported(wanted: str, supported: str) -> ModelError:
    return ModelError(f"The model needs {wanted}, but this boxaudit has {supported}. Upgrade it, or run `fit` again.")


def _positive_integer() -> fields.Integer:
    return fields.Integer(required=True, strict=True, validate=validate.Range(min=1))


class _HubWeightsSchema(Schema):
    repository = fields.String(required=True)
    revision = fields.String(required=True)


class _SpecSchema(Schema):
    version = _positive_integer()
    dinov2 = fields.Nested(_HubWeightsSchema, required=True)
    resnet = fields.Nested(_HubWeightsSchema, required=True)
    dinov2_layers = fields.List(_positive_integer(), required=True, validate=validate.Length(min=1))
    coarse_channels = _positive_integer()
    middle_channels = _positive_integer()
    fine_channels = _positive_integer()
    tile_cells = _positive_integer()
