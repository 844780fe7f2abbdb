"""Scaled dot-product attention, with the settings that change its speed."""

from __future__ import annotations

from cydnn.cli.kinds.fields import BATCH, DTYPE, Field
from cydnn.cli.kinds.kind import Kind
from cydnn.cli.values import Words, real, switch, whole
from cydnn.tuning.attention.problem import AttentionProblem

_CORNERS = Words(top_left="true yes 1", bottom_right="", none="false no 0")
_ORDERS = Words(BHSD="", BSHD="")
FIELDS = (
    Field("heads", whole, "those of the queries", True, synonyms="num_heads n_heads"),
    Field("queries", whole, "the length of each sequence", True, synonyms="q_len seqlen_q"),
    Field("head_size", whole, "of a query or a key", True, synonyms="head_dim", label="size {}"),
    BATCH,
    Field("keys", whole, "by default as many as the queries", synonyms="kv_len seqlen_kv"),
    Field("key_heads", whole, "by default those of the queries", synonyms="kv_heads num_kv_heads"),
    Field("value_size", whole, "by default the head size"),
    Field("causal", _CORNERS, "top_left, bottom_right or none (the default)", synonyms="is_causal"),
    Field("window", whole, "how many keys a causal query sees"),
    Field("dropout", real, "the share of probabilities to drop", synonyms="dropout_p"),
    Field("statistics", switch, "forward writes what backward needs", usual=False),
    Field("order", _ORDERS, "of the axes in memory: BHSD (the default) or BSHD", label="{}"),
    DTYPE._replace(help="bfloat16 (the default), float16, float32, float64 or float8_e4m3fn"),
)

KIND = Kind(
    "attention",
    "attention",
    AttentionProblem.of,
    FIELDS,
    marks=("heads", "head_size"),
    directions=("forward", "backward"),
    synonyms="sdpa",
    keywords=lambda fields: (
        {"batch": 1} | {name: x for name, x in fields.items() if (name, x) != ("causal", "none")}
    ),
)
