"""The structs of native/plan.h, field for field."""

from ctypes import Structure, addressof, c_double, c_int64, c_void_p
from enum import IntEnum

MAX_PROJECTIONS = 4
PANEL_ROWS = 16
SLICE_COLUMNS = 32
QUANTS_BYTES = 80  # of one slice of quantized activations
OUTLIERS = SLICE_COLUMNS  # of a screen
NO_ACTIVATION = -1


class RowSet(IntEnum):
    ALL = 0
    OUTPUTS = 1
    LOGITS = 2


def _fields(*runs: tuple[str, type]) -> list[tuple[str, type]]:
    return [(name, kind) for names, kind in runs for name in names.split()]


class Batch(Structure):
    _fields_ = _fields(
        ("threads", c_void_p),
        ("counts", c_int64 * 3),
        ("rows arenas", c_void_p * 3),
        ("lane_count", c_int64),
        ("lanes tables extras", c_void_p),
        ("pools", c_void_p * 3),
        ("unit_strides", c_int64 * 3),
        ("scratch", c_void_p),
        ("scratch_bytes", c_int64),
    )


class Value(Structure):
    _fields_ = _fields(("set offset stride width bytes", c_int64))


class Matrix(Structure):
    _fields_ = _fields(("data bias scale codebook", c_void_p), ("type rows columns", c_int64))


class Input(Structure):
    _fields_ = _fields(("floats quants", Value))


class Projection(Structure):
    _fields_ = _fields(("matrix up", Matrix), ("activation", c_int64), ("residual out", Value))


class Cache(Structure):
    _fields_ = _fields(("pool offset heads head_size value_size latent window", c_int64))


class Rope(Structure):
    _fields_ = _fields(("turns", Value), ("interleaved", c_int64))


class EmbedOp(Structure):
    _fields_ = _fields(("out", Value), ("table", Matrix), ("by_position axis", c_int64))


class GivenOp(Structure):
    _fields_ = _fields(("out otherwise", Value), ("start", c_int64))


class GatherOp(Structure):
    _fields_ = _fields(("out x", Value))


class QuantizeOp(Structure):
    _fields_ = _fields(("out x", Value), ("bounded", c_int64))


class AddOp(Structure):
    _fields_ = _fields(("out a b", Value))


class MultiplyOp(AddOp):
    pass


class ActivateOp(Structure):
    _fields_ = _fields(("out x", Value), ("activation", c_int64))


class ScaleOp(Structure):
    _fields_ = _fields(("out x", Value), ("factor", c_double))


class ClampOp(Structure):
    _fields_ = _fields(("out x", Value), ("low high", c_double))


class ColumnsOp(Structure):
    _fields_ = _fields(("out x", Value), ("start groups", c_int64))


class ScaleByPositionOp(Structure):
    _fields_ = _fields(("out x", Value), ("period", c_int64), ("growth", c_double))


class ConcatOp(Structure):
    _fields_ = _fields(("out a b", Value), ("groups shared", c_int64))


class NormOp(Structure):
    _fields_ = _fields(
        ("out quants x", Value),
        ("bounded size centered gain_width", c_int64),
        ("eps", c_double),
        ("gain bias", c_void_p),
    )


class ProjectHeadsOp(Structure):
    _fields_ = _fields(("out", Value), ("x", Input), ("matrix", Matrix))


class ProjectOp(Structure):
    _fields_ = _fields(("x", Input), ("count", c_int64), ("projections", Projection * MAX_PROJECTIONS))


class TurnsOp(Structure):
    _fields_ = _fields(("out", Value), ("frequencies axes", c_void_p), ("magnitude", c_double))


class StoreOp(Structure):
    _fields_ = _fields(("k v", Value), ("cache", Cache), ("rope", Rope))


class AttendOp(Structure):
    _fields_ = _fields(
        ("out q", Value),
        ("cache", Cache),
        ("rope", Rope),
        ("scale", c_double),
        ("lookahead", c_int64),
        ("sinks", c_void_p),
        ("blocks", Value),
    )


class Routing(Structure):
    _fields_ = _fields(
        ("sigmoid groups groups_used group_top normalized", c_int64), ("scale", c_double), ("bias", c_void_p)
    )


class ExpertsOp(Structure):
    _fields_ = _fields(
        ("out scores", Value),
        ("x", Input),
        ("gate up down", Matrix),
        ("used activation bounded paged", c_int64),
        ("scales", c_void_p),
        ("routing", Routing),
        ("routes sources results", Value),
        ("inner", Input),
    )


class ConvolveOp(Structure):
    _fields_ = _fields(("out x", Value), ("offset taps activation", c_int64), ("weights bias", c_void_p))


class ScanOp(Structure):
    _fields_ = _fields(
        ("out xbc steps gates", Value),
        ("offset groups state_size head_size", c_int64),
        ("decay step_bias skip", c_void_p),
    )


class DeltaOp(Structure):
    _fields_ = _fields(
        ("out alpha beta", Value),
        ("convolution", ConvolveOp),
        ("key_heads value_heads key_size value_size grouped", c_int64),
        ("decay alpha_bias", c_void_p),
        ("eps", c_double),
    )


class ScreenOp(Structure):
    _fields_ = _fields(
        ("out x", Value),
        ("head coarse", Matrix),
        ("num_settled outliers centre errors slacks", c_void_p),
        ("first_panel end_panel", c_int64),
    )


class BuildScreenOp(ScreenOp):
    pass


# In the order of OpKind.
OP_KINDS: tuple[type[Structure], ...] = (
    EmbedOp,
    GatherOp,
    QuantizeOp,
    AddOp,
    MultiplyOp,
    ActivateOp,
    ScaleOp,
    ColumnsOp,
    NormOp,
    ProjectOp,
    TurnsOp,
    StoreOp,
    AttendOp,
    ExpertsOp,
    DeltaOp,
    ScaleByPositionOp,
    ConcatOp,
    ProjectHeadsOp,
    ConvolveOp,
    ScanOp,
    GivenOp,
    ClampOp,
    ScreenOp,
    BuildScreenOp,
)


class Op(Structure):
    _fields_ = _fields(("kind", c_int64), ("arguments", c_void_p))


def op_for(arguments: Structure) -> Op:
    """Its kind is that of their class. The caller keeps them alive."""
    return Op(OP_KINDS.index(type(arguments)), addressof(arguments))


class Repack(Structure):
    _fields_ = _fields(("source target", c_void_p), ("type rows columns mapped", c_int64))
