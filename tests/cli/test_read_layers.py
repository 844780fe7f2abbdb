"""Tables in the styles of other tools: Keras, PyTorch, SCALE-Sim and DeepBench."""

import pytest

from support.inputs import listed

KERAS = "name,input_shape,filters,kernel_size,strides,padding,data_format\n"
TYPED = "name,type,batch,in_channels,height,width,out_channels,kernel,stride,pad\n"
SCALE_SIM = (
    "Layer name, IFMAP Height, IFMAP Width, Filter Height, Filter Width, Channels, Num Filter, "
    "Strides,\n"
)
DEEPBENCH = """Dense Matrix Multiplication,,,,,,
,M,N,K,A Transpose,B Transpose,
,1760,16,2048,N,T,
,,,,,,
Recurrent Layers - Vanilla,Hidden Units,N,Timesteps,,,
,1760,16,50,,,
,,,,,,
Recurrent Layers - GRU,,,,,,
,Hidden Units,N,Timesteps,,,
,2816,32,1500,,,
,,,,,,
All-Reduce,Size (floats),Number of processors,,,,
,100000,2,,,,
"""
NEWER_KINDS = {
    "batch,heads,seq_len,head_dim,causal\n8,16,2048,128,yes\n": {
        "kind": "attention", "batch": 8, "heads": 16, "queries": 2048, "head_size": 128,
        "causal": "top_left",
    },
    "m,n,k,dtype\n4096,4096,4096,float8_e4m3fn\n": {"m": 4096, "k": 4096, "dtype": "float8_e4m3fn"},
    "B,M,N,K,dtype\n96,512,512,64,bf16\n": {"kind": "gemm", "batch": 96, "m": 512, "k": 64},
    "norm,input,eps\nrms,8x1024x768,1e-3\n": {"norm": "rms", "input": [8, 1024, 768], "epsilon": 1e-3},
    "kind,input,filter,activation\nfused,2x8x9x9,4x8x3x3,relu\n": {
        "kind": "fused_convolution", "filter": [4, 8, 3, 3], "activation": "relu",
    },
}  # fmt: skip


@pytest.mark.parametrize(
    "change",
    [str, str.upper, str.title, "Our model\n\n{}".format]
    + [lambda text, mark=mark: text.replace(",", mark) for mark in (";", "\t", " | ", "  ", ", ")],
)
@pytest.mark.parametrize("content", NEWER_KINDS, ids=range(len(NEWER_KINDS)))
def test_every_kind_is_read_however_its_table_is_saved(content, change):
    (record,), warnings = listed(change(content))
    assert ({key: record[key] for key in NEWER_KINDS[content]}, warnings) == (NEWER_KINDS[content], [])


def test_attention_with_no_batch_is_told():
    assert "a batch of 1" in listed("batch,heads,seq_len,head_dim\n,4,16,64").warnings[0]


def test_b_is_the_batch_only_where_nothing_else_is():
    assert listed("batch,b,m,n,k\n4,7,8,8,8").pick("batch") == [4]
    assert listed("a,b,m,n,k\nf16,f16,8,8,8").pick("batch") == [1]


def test_attention_and_an_rnn_may_share_a_column_of_lengths():
    content = "cell,hidden,heads,head_dim,batch,seq_len\ngru,8,,,2,10\n,,4,64,2,20"
    assert listed(content).pick("steps", "queries") == [(10, None), (None, 20)]


@pytest.mark.parametrize(
    ("content", "input", "warns"),
    [
        (
            KERAS + 'a,"(8, 56, 56, 64)",128,"(3, 3)","(1, 1)",same,channels_last',
            [8, 64, 56, 56],
            False,
        ),
        (KERAS + 'a,"(8, 30, 40, 64)",128,3,1,same,channels_last', [8, 64, 30, 40], False),
        (KERAS + 'a,"(None, 56, 56, 64)",128,3,1,same,channels_last', [1, 64, 56, 56], True),
        (KERAS + 'a,"(8, 64, 56, 56)",128,3,1,same,channels_first', [8, 64, 56, 56], False),
        (KERAS + 'a,"(8, 64, 56, 56)",128,3,1,same,channels_last', [8, 64, 56, 56], True),
        ("input,c,k,kernel\n8x30x40x64,64,128,3", [8, 64, 30, 40], False),
        ("input,k,kernel,format\n8x64x56x56,128,3,NHWC", [8, 64, 56, 56], False),
        ("input,k,kernel,format\n8x56x56x64,128,3,NHWC", [8, 64, 56, 56], True),
        ("input,filter,format\n8x64x64x32,128x64x3x3,NHWC", [8, 64, 64, 32], False),
        ("input,k,kernel\n8x64x64x32,128,3", [8, 64, 64, 32], True),
    ],
)
def test_a_shape_may_have_its_channels_last_and_a_guess_is_told(content, input, warns):
    found = listed(content)
    assert (found.pick("input", "filter"), bool(found.warnings)) == ([(input, [128, 64, 3, 3])], warns)


@pytest.mark.parametrize("type", ["ConvTranspose2d", "Conv2DTranspose", "deconv", "transposed conv"])
def test_a_transposed_layer_is_the_gradient_of_a_convolution(type):
    found = listed(f"{TYPED}up,{type},2,64,16,16,32,4,2,1")
    assert found.pick("input", "filter", "direction") == [
        ([2, 32, 32, 32], [64, 32, 4, 4], "backward_data")
    ]
    assert found.warnings == []


def test_a_transposed_layer_has_the_shapes_of_pytorchs():
    torch = pytest.importorskip("torch")
    layer = torch.nn.ConvTranspose2d(6, 4, (3, 2), (3, 2), (1, 0), (2, 1), groups=2, dilation=2)
    expected = list(layer(torch.zeros(2, 6, 5, 7)).shape), list(layer.weight.shape), "forward"
    for titles, cells in ("k,kernel", "4,3x2"), ("filter", "6x2x3x2"):
        header = f"transposed,input,{titles},stride,pad,output_padding,groups,dilation,direction"
        found = listed(f"{header}\nyes,2x6x5x7,{cells},3x2,1x0,2x1,2,2,dgrad")
        assert found.pick("input", "filter", "direction") == [expected]


def test_a_layers_type_says_what_it_is():
    found = listed(
        f"{TYPED}a,Conv2d,2,8,9,9,4,3,1,1\nb,DepthwiseConv2D,2,8,9,9,8,3,1,1\n"
        "c,MaxPool2d,2,8,9,9,8,2,2,0\nd,Linear,2,8,,,10,,,\ne,fp16,2,8,9,9,4,3,1,1"
    )
    assert found.pick("name", "filter", "dtype") == [
        ("a", [4, 8, 3, 3], "float32"),
        ("b", [8, 1, 3, 3], "float32"),
        ("e", [4, 8, 3, 3], "float16"),
    ]
    assert ["'MaxPool2d' are skipped" in found.warnings[0], "'Linear'" in found.warnings[1]] == [
        True
    ] * 2


def test_scale_sims_topologies():
    found = listed(f"{SCALE_SIM}first, 40, 40, 3, 3, 8, 16, 1,\nDP2, 38, 30, 3, 1, 16, 1, 2,\n")
    assert found.pick("input", "filter", "groups") == [
        ([1, 8, 40, 40], [16, 8, 3, 3], 1),
        ([1, 16, 38, 30], [16, 1, 3, 1], 16),
    ]


def test_a_heading_may_name_the_cell():
    found = listed("n,c,h,w,k,r,s\n2,8,16,16,8,3,3\n\nLSTM layers,hidden,batch,timesteps\n,64,4,10\n")
    keys = "input", "cell", "hidden_size", "batch", "steps"
    assert found.pick(*keys) == [([2, 8, 16, 16], *[None] * 4), (None, "lstm", 64, 4, 10)]
    assert found.warnings == []


def test_a_sheet_of_several_tables_gives_all_that_cydnn_can_run():
    found = listed(DEEPBENCH)
    assert found.pick("transpose", "cell", "hidden_size") == [
        ("NT", None, None),
        (None, "relu", 1760),
        (None, "gru", 2816),
    ]
    assert "rows under line 12" in found.warnings[-1]
