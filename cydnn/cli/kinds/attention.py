"""Scaled dot-product attention, with the settings that change its speed."""

from __future__ import annotations

from cydnn.cli.kinds.fields import BATCH, DTYPE, Field
from cydnn.cli.kinds.kind import Kind
from cydnn.cli.kinds.row import Row
from cydnn.cli.values import Fields, Words, real, switch, whole
from cydnn.tuning.attention.problem import AttentionProblem

_CORNERS = Words(top_left="true yes y 1 causal", bottom_right="", none="false no n 0")
_ORDERS = Words(BHSD="", BSHD="")
_QUERIES = "q_len seqlen_q q_seq_len seq seq_len seq_length sequence_length"
_KEY_HEADS = "kv_heads num_kv_heads n_kv_heads nheads_k num_key_value_heads"
FIELDS = (
    Field(
        "heads",
        whole,
        "those of the queries",
        True,
        synonyms="num_heads n_heads n_head q_heads num_attention_heads",
    ),
    Field("queries", whole, "the length of each sequence", True, synonyms=_QUERIES),
    Field(
        "head_size",
        whole,
        "of a query or a key",
        True,
        synonyms="head_dim d_head dim_head",
        label="size {}",
    ),
    BATCH,
    Field(
        "keys",
        whole,
        "by default as many as the queries",
        synonyms="kv_len seqlen_kv seqlen_k kv_seq_len",
    ),
    Field("key_heads", whole, "by default those of the queries", synonyms=_KEY_HEADS),
    Field("value_size", whole, "by default the head size", synonyms="head_dim_v v_head_dim"),
    Field("causal", _CORNERS, "top_left, bottom_right or none (the default)", synonyms="is_causal"),
    Field("window", whole, "how many keys a causal query sees", synonyms="sliding_window window_size"),
    Field("dropout", real, "the share of probabilities to drop", synonyms="dropout_p"),
    Field("statistics", switch, "forward writes what backward needs", usual=False),
    Field("order", _ORDERS, "of the axes in memory: BHSD (the default) or BSHD", label="{}"),
    DTYPE._replace(help="bfloat16 (the default), float16, float32, float64 or float8_e4m3fn"),
)


def _from_row(row: Row) -> Fields:
    if "batch" not in row.cells:
        row.warn("attention with no batch has a batch of 1, unless --batch is given")
    return {}


KIND = Kind(
    "attention",
    "attention",
    AttentionProblem.of,
    FIELDS,
    marks=("heads", "head_size"),
    directions=("forward", "backward"),
    synonyms="sdpa",
    from_row=_from_row,
    keywords=lambda fields: (
        {"batch": 1} | {name: x for name, x in fields.items() if (name, x) != ("causal", "none")}
    ),
)
