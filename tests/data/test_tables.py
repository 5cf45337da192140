import csv
import gzip
import io
import random

import numpy as np
import pytest

from jhash.data import load_dataset, read_image_list, read_table, read_word_vectors
from jhash.data.label_cells import parse_detail_cells
from jhash.errors import InputError

COLUMNS = ("image", "text", "labels")
IMAGE_TABLE = 'image,text,labels\na.jpg,"café, crème",x|y\nb.jpg,,z\n'
FEATURES = np.random.default_rng(0).normal(size=(12, 4)).round(3)


def format_csv(rows, **options):
    buffer = io.StringIO()
    csv.writer(buffer, **options).writerows(rows)
    return buffer.getvalue()


def format_features(extra_columns, names=("f0", "f1", "f2", "f3")):
    rows = zip(*extra_columns.values(), *FEATURES.T.tolist(), strict=True)
    return format_csv([[*extra_columns, *names], *rows] if names else rows)


@pytest.mark.parametrize(
    "text",
    [
        IMAGE_TABLE,
        "\ufeff" + IMAGE_TABLE.replace("\n", "\r\n"),
        IMAGE_TABLE.replace("\n", "\r"),
        f"```csv\n{IMAGE_TABLE}```\n",
        "My images, 2026\n\n" + IMAGE_TABLE.replace("\n", "\n,,\n\n"),
        IMAGE_TABLE.replace("b.jpg", "Image,text,labels\nb.jpg"),
        "sep=;\nImage;TEXT;Label\na.jpg;café, crème;x|y\nb.jpg;;z",
        "labels\tnote\timage\ttext\nx|y\t\ta.jpg\tcafé, crème\nz\tok\tb.jpg\n",
        ' image , text , labels,\na.jpg , "café, crème" , x|y,\nb.jpg,, z,\n',
    ],
)
def test_read_table_ignores_separator_title_and_padding(write_file, text):
    expected = {"image": ["a.jpg", "b.jpg"], "text": ["café, crème", ""], "labels": ["x|y", "z"]}
    assert read_table(write_file(text), COLUMNS) == expected


@pytest.mark.parametrize("delimiter", ",\t;")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_read_table_returns_the_cells_that_a_csv_writer_wrote(write_file, delimiter, quoting):
    rng = random.Random(0)
    cells = ["".join(rng.choices('ab",;\t\n ', k=8)).strip() for _ in range(200)]
    cells.append("word " * 40_000 + "end")
    text = format_csv([("id", "text"), *enumerate(cells)], delimiter=delimiter, quoting=quoting)
    assert read_table(write_file(text), ["text"]) == {"text": cells}


@pytest.mark.parametrize(
    "cells",
    [
        ['"The ferry is late.', "It left at noon.", 'We will wait."', "a boat"],
        ['"Hello" she said', 'a 5" disk', '"unclosed'],
    ],
)
def test_read_table_keeps_literal_quotes_in_unquoted_tsv(write_file, cells):
    text = "id\ttext\n" + "".join(f"{row}\t{cell}\n" for row, cell in enumerate(cells))
    assert read_table(write_file(text, "table.tsv"), ["text"]) == {"text": cells}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (IMAGE_TABLE.encode("cp1252"), "save it as UTF-8"),
        (IMAGE_TABLE.encode("utf-16"), "save it as UTF-8"),
        (IMAGE_TABLE.replace('"', ""), "line 2: 4 cells"),
        (IMAGE_TABLE.replace('e"', "e"), "line 2: .* quotes"),
        ("a.jpg,cat\n", "add a header"),
        ("image,Image\n", "two columns named image"),
    ],
)
def test_read_table_rejects_malformed_input_with_its_cause(write_file, text, message):
    with pytest.raises(InputError, match=message):
        read_table(write_file(text), COLUMNS)


@pytest.mark.parametrize(
    "text",
    [
        "0.5,1,-2\n3,4,5\n",
        "# saved in 2026\n 5e-1  1 -2\n\n3 4 5\n",
        "# a b c\n0.5 1 -2\n3 4 5\n",
        "# a,b,c\n0.5,1,-2\n3,4,5\n",
        "Features\na;b;c\n0,5;1;-2\n3;4;5\n",
        "0,1,2\n0.5,1,-2\n3,4,5\n",
        ",0,1,2\n0,0.5,1,-2\n1,3,4,5\n",
        '"a" "b" "c"\n"x" 0.5 1 -2\n"y" 3 4 5\n',
        "a,b,c\n1,0.5,1,-2\n2,3,4,5\n",
        "My features, final\n0.5,1,-2\n3,4,5\n",
        "x.jpg,0.5,1,-2,\ny.jpg,3,4,5,dog\n",
        "id|a|b|c\nx|0.5|1|-2\ny|3|4|5\n",
        "id,400.5,401.5,402.5\nx,0.5,1,-2\ny,3,4,5\n",
        "id,1,2,3\na,0.5,1,-2\nb,3,4,5\n",
        "0,1,2,label\n0.5,1,-2,7\n3,4,5,8\n",
        "a,b,ID,c,note\n0.5,1,17,-2,fine\n3,4,18,5\n",
        "doc_id,a,b,c,y\n17,0.5,1,-2,1\n18,3,4,5,0\n",
        "movieId,x,y,z\n17,0.5,1,-2\n18,3,4,5\n",
        "Year,a,b,c,fold\n1999,0.5,1,-2,0\n2001,3,4,5,1\n",
        "a,b,c\n0.5,1,-2\na,b,c\n3,4,5\n",
        'id,tokens,embedding\na,19,"[0.5, 1, -2]"\nb,20,"[3, 4, 5]"\n',
        'text,vector\nsea,"[ 0.5  1.\n -2. ]"\nsky,[3. 4. 5.]\n',
        'embedding\n"[0.5,1,-2]"\n"[3,4,5]"\n',
        "[0.5, 1, -2]\n[3, 4, 5]\n",
        "x.jpg\t0.5\t1\t-2\tcat\ny.jpg\t3\t4\t5\tdog\n",
    ],
)
def test_feature_table_formats_give_the_same_matrix(write_file, text):
    assert load_dataset(write_file(text)).views["image"].tolist() == [[0.5, 1, -2], [3, 4, 5]]


def test_gzipped_table_loads(write_file):
    name = write_file(gzip.compress(format_features({}).encode()), "table.csv.gz")
    np.testing.assert_array_equal(load_dataset(name).views["image"], FEATURES)


@pytest.mark.parametrize(
    "format_cell",
    [
        lambda row: str(row.tolist()),
        lambda row: str([row.tolist()]),
        lambda row: str(tuple(row.tolist())),
        lambda row: str(list(row)),
        lambda row: str([str(value) for value in row]),
        lambda row: repr(row.astype(np.float32)),
        lambda row: f"tensor({row.tolist()}, device='cuda:0')",
        lambda row: "{" + ",".join(map(str, row)) + "}",
        *(lambda row, s=separator: s.join(map(str, row)) for separator in " ,;|"),
    ],
)
@pytest.mark.parametrize("name", ["embedding", "output"])
def test_vector_notations_give_the_same_matrix(write_file, format_cell, name):
    rows = [(f"d{i}", 10 + 3 * i, format_cell(row)) for i, row in enumerate(FEATURES)]
    data = load_dataset(write_file(format_csv([("id", "token_count", name), *rows])))
    np.testing.assert_array_equal(data.views["image"], FEATURES)


def test_vector_cell_longer_than_the_csv_module_limit_loads(write_file):
    vectors = np.random.default_rng(0).normal(size=(3, 8192))
    text = format_csv([("id", "embedding"), *enumerate(map(str, vectors.tolist()))])
    np.testing.assert_array_equal(load_dataset(write_file(text)).views["image"], vectors)


def test_empty_vector_cell_is_a_missing_view(write_file):
    text = 'id,image_vector,text_vector\na,,"[1,2]"\nb,"[3,4,5]",NULL\n'
    views = load_dataset(write_file(text)).views
    np.testing.assert_equal(views["image"], [[np.nan] * 3, [3, 4, 5]])
    np.testing.assert_equal(views["text"], [[1, 2], [np.nan] * 2])


@pytest.mark.parametrize(
    "text",
    [
        format_features({"year": range(1990, 2014, 2)}),
        format_features({"X": range(1, 13)}, "abcd"),
        format_features({"cv_fold": [0, 1] * 6, "id": "abcdefghijkl"}),
        format_features({"row": range(12)}, ()),
        format_features({}, (1, 2, 3, 4)),
        format_features({"note": "abcdefghijkl", "year": [1999] * 12}, range(4)),
    ],
)
def test_row_numbers_and_metadata_are_neither_features_nor_labels(write_file, text):
    data = load_dataset(write_file(text))
    np.testing.assert_array_equal(data.views["image"], FEATURES)
    assert data.labels is None


def test_real_valued_columns_with_metadata_names_are_features(write_file):
    name = write_file(format_features({}, ("heat_index", "fold_change", "no", "key")))
    np.testing.assert_array_equal(load_dataset(name).views["image"], FEATURES)


def test_one_hot_label_columns_are_labels_and_not_features(write_file):
    data = load_dataset(write_file(format_features({"label_0": [0, 1] * 6, "label_1": [1, 0] * 6})))
    np.testing.assert_array_equal(data.views["image"], FEATURES)
    assert data.labels.argmax(axis=1).tolist() == [1, 0] * 6


def test_numeric_column_outside_the_feature_series_needs_a_role(write_file):
    name = write_file(format_features({"price": [5, 7, 7] * 4}))
    with pytest.raises(InputError, match=r"columns price may not be features.*--detail_columns"):
        load_dataset(name)
    for options in ({"detail_columns": ["price"]}, {"feature_columns": "f*"}, {"labels": "price"}):
        np.testing.assert_array_equal(load_dataset(name, **options).views["image"], FEATURES)
    assert load_dataset(name, detail_columns="price").details["price"].tolist() == [5, 7, 7] * 4
    assert load_dataset(name, labels="price").class_names.tolist() == ["5", "7"]
    assert load_dataset(name, feature_columns="*").views["image"].shape == (12, 5)


@pytest.mark.parametrize(
    "text",
    [
        "0\n1\n0\n",
        "y\n1\n2\n1\n",
        "1 2 1\n",
        "0.000000000000000000e+00\n1.000000000000000000e+00\n0.000000000000000000e+00\n",
        "label\nFALSE\nTRUE\nFALSE\n",
        "sea lion\nseal\nsea lion\n",
        "Class,\nant,\nbee,\nant,\n",
        "id,animal\na,ant\nb,bee\nc,ant\n",
        "id,year,genre\na,1999,jazz\nb,2004,rock\nc,2010,jazz\n",
        "category_id,label\n1,ant\n1,bee\n2,ant\n",
        "sample_id,class_id\n7,3\n8,5\n9,3\n",
        "id,label\na,9007199254740992\nb,9007199254740993\nc,9007199254740992\n",
        "a.jpg,ant\nb.jpg,bee\nc.jpg,ant\n",
        "ant;bee\n1;0\n0;1\nTRUE;FALSE\n",
        "image,year\n1,0\n0,1\n1,0\n",
        'label\n"crane, bird"\n"tench, Tinca tinca"\n"crane, bird"\n',
    ],
)
def test_label_file_formats_give_the_same_matrix(write_file, text):
    data = load_dataset(write_file("1,2\n3,4\n5,6\n", "x.csv"), labels=write_file(text))
    assert data.labels.tolist() == [[1, 0], [0, 1], [1, 0]]


@pytest.mark.parametrize(
    "cells",
    [
        *(["sea", f"sky{separator}sea", "sky", ""] for separator in ("|", ",", ", ", ";")),
        ["['sea']", "['sky', 'sea']", '["sky"]', "[]"],
        ["['sea']", "['sky' 'sea']", "['sky']", "[]"],
        ["{sea}", "{sky,sea}", "{sky}", "NULL"],
        ["('sea',)", "('sky', 'sea')", "('sky',)", "()"],
        ["[1, 0]", "[1, 1]", "[0, 1]", "[0, 0]"],
        ["[1. 0.]", "[1. 1.]", "[0. 1.]", ""],
        ["[True, False]", "[True, True]", "[False, True]", "[False, False]"],
        ["sea", 'c("sky", "sea")', "sky", "set()"],
        ["0", "0 1", "1", "-1"],
        ["[3]", "[3, 7]", "[7]", "[]"],
        ["3", "7,3", "7", ""],
    ],
)
def test_label_lists_in_cells_give_several_classes(write_file, cells):
    features = write_file("1,2\n3,4\n5,6\n7,8\n", "x.csv")
    data = load_dataset(
        features, labels=write_file(format_csv([("id", "labels"), *enumerate(cells)]))
    )
    assert data.labels.tolist() == [[1, 0], [1, 1], [0, 1], [0, 0]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,label\na,sky\nb,sky sea\nc,sea\n", "'sky sea' may be one class or several"),
        ('id,label\na,"sky,sea"\nb,cat\nc,dog\n', "'sky,sea' may be one class or several"),
        ("id,label\na,0.5\nb,1\nc,2\n", "0.5 is neither a whole number nor a name"),
        ("sky,sea\nsky\nsea,sky\n", "'sea' in several columns"),
        ("id,a,b,c\na,1,0,0\nb,0,?,1\nc,0,0,1\n", "line 3, column b"),
        ("genre,size\njazz,3\nrock,4\njazz,5\n", r"table.csv:COLUMN"),
        ("id,label\na,{sky: 1}\nb,{sea: 1}\nc,\n", "is a mapping"),
        ("id,year\na,1999\nb,2004\nc,1999\n", r"table.csv:COLUMN"),
        ("id,size,genre\na,3,jazz\nb,4,rock\nc,3,jazz\n", r"table.csv:COLUMN"),
    ],
)
def test_ambiguous_label_files_are_rejected(write_file, text, message):
    with pytest.raises(InputError, match=message):
        load_dataset(write_file("1,2\n3,4\n5,6\n", "x.csv"), labels=write_file(text))


def test_bit_strings_and_lists_in_string_arrays_give_several_classes(write_file):
    features = write_file("1,2\n3,4\n5,6\n7,8\n", "x.csv")
    np.save("y.npy", ["a", "a,b", "c", "b"])
    for labels in ("y.npy", write_file("label\n100\n110\n001\n010\n")):
        matrix = load_dataset(features, labels=labels).labels
        assert matrix.tolist() == [[1, 0, 0], [1, 1, 0], [0, 0, 1], [0, 1, 0]]


def test_named_ids_take_precedence_over_pandas_row_numbers(write_file):
    data = load_dataset(write_file(",id,e0,e1\n0,007,1,2\n1,1.10,3,4\n"))
    assert (data.ids.tolist(), data.views["image"].tolist()) == (["007", "1.10"], [[1, 2], [3, 4]])


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1999", "-3"], np.array([1999, -3])),
        (["1.5", "", "NULL"], np.array([1.5, np.nan, np.nan])),
        (["007", "12"], np.array(["007", "12"])),
        (["en", "NA", ""], np.array(["en", "NA", ""])),
    ],
)
def test_detail_cells_are_numbers_only_if_nothing_is_lost(cells, expected):
    np.testing.assert_array_equal(parse_detail_cells(cells), expected, strict=True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1;1,234\n2;3\n", "line 1, column column2: the ',' in '1,234'"),
        ("1,2\n3,n/a\n", "line 2, column column2: 'n/a' is not a number"),
        ("1,2\n3\n", "line 2, column column2: the cell is empty"),
        ("#DIV/0!,2\n3,4\n", "line 1, column column1: '#DIV/0!' is not a number"),
        ("a,b\n1,12%\n2,15%\n", "line 2, column b: '12%' is not a number"),
        ("id,a,b\n" + "x,,1\n" * 40 + "y,2,1\n", "line 2, column a: the cell is empty"),
        ("a,1\nb,2\nTotal,3\n", "row of totals"),
        ("id,a,b\nf0,0.5,1.5\nlabel,0,1\n", "items are columns"),
        ('id,v\na,"[1, 2]"\nb,"[3]"\n', "line 3: 1 numbers, not 2"),
        ("id,v\na,[1 2 ... 9]\n", "line 2: '...' is not a number"),
        ("id,size,embedding\na,1,AACAPw==\nb,2,AAAAQA==\n", "embedding holds 'AACAPw=='"),
        ("2019,2020,2022\n0.5,1.5,2.5\n", "may be column names or data"),
        (format_features({"class": [0, 1, 2] * 4}, ()), "column1 may not be features"),
        (format_features({"votes": [3, 1, 2] * 4}, "abcd"), "votes may not be features"),
        ('id,v\na,"[1, 2]"\nExported today\n', "line 3: the last row has one cell"),
        ("id,size,emb_384\na,1,{1:0.5}/5\nb,1,{2:0.5}/5\n", "column emb_384 holds"),
        ("id,embedding\na,[1, 2, 3, 4]\nb,[5, 6, 7, 8]\n", "line 2: 5 cells, not 2"),
        (IMAGE_TABLE, "embed images"),
    ],
)
def test_ambiguous_feature_tables_are_rejected_with_their_cause(write_file, text, message):
    with pytest.raises(InputError, match=message):
        load_dataset(write_file(text))


def test_word_with_no_break_space_is_one_word(write_file):
    name = write_file("new\xa0york 9 9\nnew 1 0\nroute 66 5 5\nyork 0 1\nroute 2 2\n", "words.txt")
    vectors = read_word_vectors(name, ["new", "new york", "route", "route 66"])
    assert vectors.tolist() == [[1, 0], [9, 9], [2, 2], [5, 5]]


def test_random_text_loads_or_raises_a_one_line_error(write_file):
    pieces = [*',,;\t \n\n\n\r"|001-.é[]#', "label", "image", "id", "cat", "1e999", "nan", "9" * 30]
    features = write_file("1,2\n3,4\n", "x.csv")
    readers = (
        load_dataset,
        read_image_list,
        lambda path: load_dataset(features, labels=path),
        lambda path: load_dataset(features, labels="y.txt", class_names=path),
        lambda path: load_dataset(features, labels="y.txt", class_vectors=path),
        lambda path: read_table(path, COLUMNS),
        lambda path: read_word_vectors(path, ["cat"]),
    )
    write_file("0\n1\n", "y.txt")
    rng, errors = random.Random(0), []
    for _ in range(150):
        path = write_file("".join(rng.choices(pieces, k=rng.randrange(25))))
        for read in readers:
            try:
                read(path)
            except InputError as error:
                errors.append(str(error))
    assert 0 < len(errors) < 150 * len(readers)
    assert not [error for error in errors if "\n" in error or "corrupt" in error]
