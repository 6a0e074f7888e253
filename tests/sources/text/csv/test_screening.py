import pytest

from streamlda.errors import InputError

ROWS = "x,y\n" + "1.5,a\n2.5,b\n" * 20


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("block", [64, 66, 1 << 20])
@pytest.mark.parametrize(
    "last", ["80,Total\n", "80,Grand total", '"80","SUM"\r\n,\n\n', "80,All\n", "80,Subtotal\n"]
)
def test_a_last_row_of_totals_is_a_bad_row(read, last, block, portable):
    settings = {"label": "y", "block": block, "portable": portable}
    with pytest.raises(InputError, match=r"line 42: the last row .* row of totals"):
        read(ROWS + last, **settings)
    result = read(ROWS + last, on_bad_rows="missing", **settings)
    assert (result.columns["y"], result.skipped["bad row"]) == (["a", "b"] * 20, 1)


@pytest.mark.parametrize("block", [64, 1 << 20])
@pytest.mark.parametrize(
    "text",
    [
        "x,y\n1,total\n" + "1,a\n" * 40 + "2,total\n",
        "x,y\n" + "1,a\n" * 15 + "2,total\n" + "1,a\n" * 40,
        "kind,x,y\n" + "part,1,a\n" * 40 + "total,2,a\n",
    ],
)
def test_total_may_be_a_class_or_a_level(read, text, block):
    assert len(read(text, label="y", block=block).lines) == text.count("\n") - 1


def test_each_word_for_totals_is_judged_by_itself(read):
    text = "kind,x,y\n" + "all,1,a\npart,2,b\n" * 20 + "Subtotal,60,\nTotal,60,\n"
    result = read(text, label="y", on_bad_rows="skip")
    assert (result.columns["kind"], result.skipped["bad row"]) == (["all", "part"] * 20, 2)


def test_a_few_rows_between_two_stray_quotes_are_rows(read):
    text = 'n,item,y\n1,"nail,a\n2,bolt,b\n3,5",a\n4,nut,b\n'
    with pytest.raises(InputError, match=r"line 2, column item: a quote is opened.*--quote none"):
        read(text)
    assert read(text, quote="").columns["item"] == ['"nail', "bolt", '5"', "nut"]
    assert read(text, on_bad_rows="skip").columns["n"] == [2, 3, 4]
    vouched = read(text, quote='"')
    assert (vouched.columns["item"], vouched.notes) == (["nail,a\n2,bolt,b\n3,5", "nut"], [])


def test_a_quote_inside_a_field_is_text(read):
    result = read('n,item\n1,5" nail\n2,bolt\n3,7"\n')
    assert result.columns["item"] == ['5" nail', "bolt", '7"']


@pytest.mark.parametrize("later", ["plain", '"quoted"', '5" nail', '""'])
@pytest.mark.parametrize("block", [64, 1 << 20])
def test_an_unclosed_quote_swallows_nothing(read, later, block):
    text = 'n,item\n1,a\n2,"oops\n' + "3,b\n" * 50 + f"4,{later}\n"
    with pytest.raises(InputError, match="line 3, column item: a quote is opened and never"):
        read(text, block=block)
    result = read(text, block=block, on_bad_rows="skip")
    assert (len(result.lines), result.skipped) == (52, {"bad row": 1})


def test_two_stray_quotes_among_rows_of_text_alone_swallow_none(read):
    text = 'n,item,y\nk,"nail,a\nl,bolt,b\nm,5",a\no,nut,b\n'
    with pytest.raises(InputError, match=r"line 2, column item: .*--quote none"):
        read(text)
    assert read(text, quote="").columns["n"] == list("klmo")
    assert read(text, quote='"').columns["n"] == list("ko")


def test_two_stray_quotes_on_neighbouring_lines_are_pointed_out(read):
    [note] = read('n,item,y\nk,"nail,a\nm,5",a\no,nut,b\n').notes
    assert "line 2: a quoted field runs over 2 lines" in note


@pytest.mark.parametrize("block", [64, 1 << 20])
@pytest.mark.parametrize("later", ['3,5",a', '3,bolt,5"', '3,", and so on",a'])
def test_many_rows_between_two_quotes_are_rows(read, later, block):
    rows = "2,bolt,b\n" * 5
    text = f'n,item,y\n{rows}1,"nail,a\n{rows}\n{rows}{later}\n{rows}'
    with pytest.raises(InputError, match="line 7, column item: a quote is opened and never"):
        read(text, block=block)
    result = read(text, block=block, on_bad_rows="skip")
    assert result.columns["n"] == [2] * 15 + [3] + [2] * 5
    assert result.skipped == {"bad row": 1, "empty row": 1}


def test_a_long_field_with_as_many_commas_as_a_row_is_one_field(read):
    verse = "one, two, three\n" * 30 + "four"
    result = read(f'n,item,y\n1,"{verse}",a\n2,bolt,b\n')
    assert (result.columns["item"], result.skipped) == ([verse, "bolt"], {})


@pytest.mark.parametrize(
    ("row", "inner"),
    [
        ('7,"{}",a', "1.5,b,2\n" * 20 + "1.5,b,2"),
        ('7,a,"{}"', "points\n" + "1.5,2.5,3\n" * 20 + "1,2,3"),
        ('7,a,"{}"', "[\n" + "1,b,\n" * 20 + "]"),
    ],
)
def test_a_table_inside_a_field_is_one_field(read, row, inner):
    result = read("n,u,v\n" + f"{row.format(inner)}\n" * 3, on_bad_rows="skip")
    assert (result.columns["n"], result.skipped) == ([7] * 3, {})
    assert [inner] * 3 in result.columns.values()
