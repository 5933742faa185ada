"""The payload: a TFLite flatbuffer with our memory plans in its metadata. See docs/format.md."""

from .ethos_u import NPU, read_any
from .metadata import FORMAT_VERSION
from .reader import Model, read
from .restoring import in_place_of, restored
from .writer import with_stand_ins, without_plans, write
