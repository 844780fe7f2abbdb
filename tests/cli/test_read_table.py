import pytest
from hypothesis import given
from hypothesis import strategies as st

from cydnn.cli.documents import run_from
from cydnn.cli.reports.spreadsheet import csv_text
from cydnn.cli.results import OUTCOME
from support.inputs import assert_read_or_refused, listed, mutations, refusal, seeded
from support.results import candidate, document, problem

HEADER = "w,h,c,n,k,s,r,pad_w,pad_h,stride_w,stride_h"
ROW = "700,161,1,4,1024,20,5,3,0,2,1"
CLEAN = f"{HEADER}\n{ROW}\n"
GEOMETRY = ("input", "filter", "padding", "stride")
EXPECTED = ([4, 1, 161, 700], [1024, 1, 5, 20], [0, 3], [1, 2])
NAMED = "name,batch,in_channels,height,width,out_channels,kernel,stride,pad\n"
SQUARE = NAMED + "a,8,3,32,32,16,3,1,1\n"
MIXED = (
    "kind,name,input,filter,padding,groups,format,cell,input_size,hidden_size,batch,steps,bidirectional,"
    "dtype,direction,count\n"
    "convolution,a,2x4x9x9,6x2x3x3,1x0,2,NHWC,,,,,,,fp16,wgrad,2\n"
    "rnn,b,,,,,,lstm,10,20,3,7,yes,half,training,1\n"
)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.upper(),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\r\r\n"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "   "),
        CLEAN.replace(",", " ,\u00a0"),
        CLEAN.replace("1024", '"1,024"'),
        CLEAN.replace("1024", "1 024"),
        CLEAN.replace("1024", "1.024e3"),
        CLEAN.replace("1024", '="1024"'),
        CLEAN.replace(",", ";").replace("1024", "1.024"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        f"Layers by batch, height and width\n2025-03-01,,\n\n{HEADER}\n\n,,,\n{ROW}",
        f"# {HEADER}\n# a comment, 1, 2\n{ROW}",
        f"{HEADER}\n{ROW.replace(',', '.0,')}.00",
        f"{HEADER.replace(',', ';')}\n{ROW.replace(',', ',0;')},0",
        f"| {HEADER.replace(',', ' | ')} |\n|{'---|' * 11}\n| {ROW.replace(',', ' | ')} |",
        f",{HEADER}\n0,{ROW}",
        "W (input - time),H,C (channels),N (batch size),K (number of filters),S (filter width),R,Pad W,"
        f"Pad-H,Horizontal Stride,Vertical Stride\n{ROW}",
        "Batch Size,in_channels,height,width,filters,kernel,pad,stride\n"
        "4,1,161,700,1024,5x20,0x3,1 \u00d7 2",
        'batch,c,input,k,filter,pad,stride\n4,1,161x700,1024,(5, 20),"[0, 3]","1,2"',
        "input,filter,padding,stride\n4x1x161x700,1024x1x5x20,0x3,1x2",
        'input_shape;out_channels;kernel_size;padding;stride\n"(4, 1, 161, 700)";1024;(5, 20);0,3;1 2',
    ],
)
def test_a_table_as_people_save_it_gives_the_clean_ones_problem(content):
    found = listed(content)
    assert (found.pick(*GEOMETRY), found.pick("count"), found.warnings) == ([EXPECTED], [1], [])


def test_extra_columns_are_ignored_and_named():
    found = listed(f"time (ms),{HEADER},strdie\n0.5,{ROW},2")
    assert found.pick(*GEOMETRY) == [EXPECTED]
    assert found.warnings == ["ignored columns: 'time (ms)', 'strdie'"]


@pytest.mark.parametrize(
    "row", ["Total,8,3,32,32,16,3,1,1", "Stage 2,,,,", ",,,px,px,,,,", "By Zoë, MIT"]
)
def test_a_heading_or_a_total_is_skipped_with_a_warning(row):
    found = listed(f"{SQUARE}{row}\n{row}\n")
    assert (found.pick("name", "count"), len(found.warnings)) == ([("a", 1)], 1)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
def test_a_name_stays_as_written(encoding):
    content = NAMED + '"é, ""one""\ntwo",8,3,32,32,16,3,1,1'
    assert listed(content.encode(encoding)).pick("name") == ['é, "one"\ntwo']


def test_one_two_and_three_spatial_axes():
    by_axis = "n,c,d,h,w,k,t,r,s,dilation,groups\n2,4,8,9,10,6,1,2,3,2,2\n2,4,,9,10,6,,2,3,1x3,1"
    assert listed(by_axis).pick("input", "filter", "dilation") == [
        ([2, 4, 8, 9, 10], [6, 2, 1, 2, 3], [2, 2, 2]),
        ([2, 4, 9, 10], [6, 4, 2, 3], [1, 3]),
    ]
    for content in "input,filter,pad\n2x4x50,6x4x5,2", "n,c,length,k,kernel,pad\n2,4,50,6,5,2":
        assert listed(content).pick(*GEOMETRY) == [([2, 4, 1, 50], [6, 4, 1, 5], [0, 2], [1, 1])]


def test_same_padding_keeps_the_outputs_size():
    found = listed(NAMED + "a,8,3,32,32,16,5,1,SAME\nb,8,3,32,32,16,3,2,same\nc,8,3,32,32,16,3,1,valid")
    sizes = [([8, 3, 32, 32], [2, 2]), ([8, 3, 33, 33], [0, 0]), ([8, 3, 32, 32], [0, 0])]
    assert found.pick("input", "padding") == sizes
    assert "asymmetric" in found.warnings[0]


def test_what_is_assumed_is_told():
    found = listed("c,image_size,k,kernel,stride\n3,32,16,3,\n")
    assert found.pick("input", "stride") == [([1, 3, 32, 32], [1, 1])]
    assert ["batch is 1" in found.warnings[0], found.warnings[1]] == [
        True,
        "an empty stride is taken as 1",
    ]


def test_deepbenchs_rnns_may_follow_its_convolutions():
    found = listed(CLEAN + "\nhidden,batch,timesteps,cell\n1760,16,50,Vanilla\n")
    keys = "cell", "input_size", "hidden_size", "batch", "steps"
    assert found.pick(*keys) == [(None,) * 5, ("relu", 1760, 1760, 16, 50)]


def test_one_table_may_have_both_kinds():
    found = listed(MIXED)
    assert found.pick(
        "kind", "dtype", "format", "direction", "bidirectional", "input_size", "count"
    ) == [
        ("convolution", "float16", "NHWC", "backward_filter", None, None, 2),
        ("rnn", "float16", None, "training", True, 10, 1),
    ]
    assert found.warnings == []


def test_the_csv_of_results_gives_each_problem_once():
    records = listed(MIXED, math_type=["tensor_op"]).records + listed(SQUARE).records
    outcome = problem(1, *[candidate(math_type="fma")] * 2)
    results = document(*(record | {key: outcome[key] for key in OUTCOME} for record in records))
    assert listed(csv_text(run_from(results))) == (records, [])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (SQUARE + "b,8,3,32,32,16,3.5,1,1", "line 3: column 'kernel': '3.5' is not a whole number"),
        (SQUARE + "\nb,8,,32,32,16,3,1,1", "line 4: column 'in_channels' has no value"),
        (SQUARE + "b,8,3,32,32,16,3", "line 3: there are 7 cells, and the header has 9"),
        (SQUARE + "b,8,3,32,32,1,024,3,1,1", "line 3: there are 10 cells"),
        (SQUARE + "b;8;3;32;32;16;3;1;1", "line 3: there are 1 cells"),
        (SQUARE + '"b,8,3,32,32,16,3,1,1\n"c",8,3,32,32,16,3,1,1', "line 3: a quote is not closed"),
        (SQUARE + 'b,8,3,32,32,16,3,1,"1', "line 3: a quote is not closed"),
        (SQUARE + "b,8,3,32,32,16,3x3x3,1,1", "line 3: column 'kernel' has 3 values"),
        (SQUARE + "b,8,3,2,2,16,7,1,1", "line 3 (b): "),
        (CLEAN.replace("1024", "1.02E+03"), "'1.02E+03' may have been rounded"),
        (CLEAN.replace(",", ";").replace("1024", "1.000"), "'1.000' could be 1 or 1000"),
        ("n;c;h;w;k;kernel;pad\n1;1;9;9;1;3;1,0", "'1,0' could be one number or two; write 1 or 1x0"),
        ("n,c,h,w,out_channels,k\n", "line 1: columns 'out_channels' and 'k' both mean filters"),
        ("n,c,h,w,k,kernel,s\n1,1,9,9,1,3,2", "columns 'kernel' and 's' give the same size"),
        ("n,c,h,w,k,r,s,p\n", "line 1: column 'p' could be the padding or"),
        ("n,c,h,w,k,kernel,d\n", "line 1: column 'd' could be the depth or the dilation"),
        ("n,c,h,w,k,R (filter width),s\n", "could be kernel_h or kernel_w"),
        ("n,c,h,w,k,r,s,pad_h\n1,1,9,9,1,3,3,1", "no column for padding_w"),
        ("n,c,h,w,r,s\n1,1,9,9,3,3", "no column for out_channels (k)"),
        (
            "input,filters,kernel\n224x224x3,8,3",
            "the order of the input's axes (224, 224, 3) is not clear",
        ),
        ("input,filter,batch\n2x4x9x9,6x4x3x3,8", "column 'input' has 2 where 'batch' has 8"),
        ("input,filter,direction\n2x4x9x9,6x4x3x3,backward", "'backward' is not one of forward, "),
        ("input,filter,count\n2x4x9x9,6x4x3x3,0", "the count is 0"),
        ("m,n,k\n,8,8", "column 'm' has no value"),
        ("hidden,batch,timesteps\n8,8,8", "no column for cell"),
    ],
)
def test_an_unclear_table_is_refused_with_the_line_and_the_cause(content, message):
    assert message in refusal(content)


def test_a_row_whose_name_makes_it_a_comment_is_told():
    found = listed("name,n,c,h,w,k,r,s\n#1 stem,8,3,9,9,4,3,3\nnext,8,4,9,9,4,3,3\n")
    assert found.pick("name") == ["next"]
    assert "are comments" in found.warnings[0]


@pytest.mark.parametrize("name", ["#1 stem", "average"])
def test_results_read_back_whatever_their_layers_are_called(name):
    run = run_from(document(problem(1, candidate(), name=name)))
    assert listed(csv_text(run)).pick("name") == [name]


@seeded
@given(mutations(CLEAN, SQUARE, MIXED, SQUARE.replace(",", ";").replace("1\n", "same\n")))
def test_a_changed_table_gives_problems_or_an_input_error(content):
    assert_read_or_refused(content)


@seeded
@given(st.lists(st.text("0123456789 .,x()-e", max_size=6), min_size=8, max_size=8))
def test_any_cells_give_problems_or_an_input_error(cells):
    assert_read_or_refused(NAMED.replace(",", "\t") + "\t".join(["a", *cells]))


@pytest.mark.parametrize("sums", ["", "int32"])
def test_an_fp8_convolution_is_not_advised_to_sum_in_integers(sums):
    message = refusal(f"input,filter,dtype,format,compute_type\n1x16x8x8,16x16x3x3,e4m3,NHWC,{sums}")
    assert "use float16 or bfloat16" in message
    assert "int32" not in message
