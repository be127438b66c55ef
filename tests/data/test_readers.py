"""Files as people save them give the same rows as the clean file, or a message that names the cause."""

import csv
import gzip
import io
import json
import os
import time
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
from data_files import chat, examples, pairs, selection, write_jsonl
from hypothesis import given, settings
from hypothesis import strategies as st

from common.base import UsageError
from common.data.read.rows import MAX_MESSAGES, MAX_NESTING, MAX_ROW_CHARACTERS

PAIRS = [("Où est le café?", "À côté, près d’ici"), ('Say "hi"', "one\ntwo"), ("Agent?", "007"), ("None?", "NA")]
ROWS = [{"prompt": prompt, "response": response} for prompt, response in PAIRS]


def table(rows, separator=","):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), delimiter=separator, lineterminator="\n")
    writer.writeheader()
    for row in rows:
        writer.writerow({key: cell if isinstance(cell, str) else json.dumps(cell) for key, cell in row.items()})
    return text.getvalue()


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def parquet(rows):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    return file.getvalue()


def saved(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


CONTAINERS = {
    "a.jsonl": lines,
    "a.json": lambda rows: json.dumps(rows, indent=2),
    "lmflow.json": lambda rows: json.dumps({"type": "text2text", "instances": rows}, ensure_ascii=False),
    "objects.json": lambda rows: "\n".join(json.dumps(row, indent=1) for row in rows),
    "a.csv": table,
    "semicolons.csv": lambda rows: table(rows, ";"),
    "a.tsv": lambda rows: table(rows, "\t"),
    "a.parquet": parquet,
    "a.jsonl.gz": lambda rows: gzip.compress(lines(rows).encode()),
    "a.csv.gz": lambda rows: gzip.compress(table(rows).encode("utf-16")),
}
SHAPES = {
    "alpaca": lambda p, r: {"instruction": p, "input": "", "output": r},
    "completion": lambda p, r: {"prompt": p, "completion": r},
    "question": lambda p, r: {"id": "1", "question": p, "answer": r},
    "text2text": lambda p, r: {"input": p, "output": r},
    "messages": lambda p, r: {"messages": chat(p, r)},
    "typed": lambda p, r: {"messages": chat([{"type": "text", "text": p}], [{"type": "text", "text": r}])},
    "sharegpt": lambda p, r: {"conversations": [{"from": "human", "value": p}, {"from": "gpt", "value": r}]},
}
# A table cannot tell a carriage return from a Windows line end, and Python 3.10 writes no NUL to one.
CHARACTERS = st.characters(exclude_categories=["Cs"], exclude_characters="\r\0") | st.sampled_from(",;|\t\n\"'{[\\")
TEXTS = st.text(CHARACTERS, max_size=20).filter(lambda text: text.strip("\ufeff\x1a").strip()) | st.sampled_from(
    ["007", "1.50", "1e5", "NA", "null", "true", "2024-01-02", "=1+1", "[1, 2]", "user", "output"]
)


@pytest.mark.parametrize("container", CONTAINERS)
@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(written=st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=4), shape=st.sampled_from(list(SHAPES)))
def test_any_rows_in_any_shape_and_container_read_back_the_same(tmp_path_factory, container, written, shape):
    content = CONTAINERS[container]([SHAPES[shape](*pair) for pair in written])
    assert pairs(saved(tmp_path_factory.getbasetemp(), container, content)) == written


@pytest.mark.parametrize("name", ["a.jsonl", "lmflow.json", "a.csv", "a.tsv"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_encodings_and_line_ends(tmp_path, name, encoding):
    content = CONTAINERS[name](ROWS).replace("\n", "\r\n").encode(encoding)
    assert pairs(saved(tmp_path, name, content)) == PAIRS


@pytest.mark.parametrize(
    "encoding, text",
    [
        ("cp1252", "Perché è così? Più città"),
        (
            "cp1252",
            "La stazione è vicina al centro della città ma il treno è spesso in ritardo "
            "perché la linea è vecchia e non si può fare di più",
        ),
        ("cp1252", "It’s £5"),
        ("cp1250", "Příliš žluťoučký kůň úpěl ďábelské ódy"),
        ("cp1250", "Play something by Erdős or Bartók or Kodály or Petőfi and Szűcs in Pécs at seven"),
        ("cp1251", "Привет как дела? Хорошо спасибо большое"),
        ("cp932", "こんにちは、元気ですか。はい、元気です"),
        ("gbk", "你好，今天天气怎么样？今天天气很好"),
    ],
)
def test_a_code_page_is_recognised_and_reported(tmp_path, encoding, text):
    path = saved(tmp_path, "a.csv", ("prompt,response\n" + "q,a\n" * 100 + f"q,{text}\n").encode(encoding))
    rows = selection(path)
    assert list(rows.examples())[-1][1].messages[1]["content"] == text
    assert any("is not UTF-8" in line and "--encoding" in line for line in rows.summary()["report"])


@pytest.mark.parametrize("question", ["Price?", "How much is a ticket?", "What does tea cost?"])
@pytest.mark.parametrize("answer", ["£5", "It costs £5.", "£12.50 a day", "5 m³", "A naïve café", "déjà vu"])
@pytest.mark.parametrize("others", [1, 100])
def test_a_doubtful_code_page_is_never_read_wrongly(tmp_path, question, answer, others):
    content = f"question,answer\n{question},{answer}\n" + "When?,At nine.\n" * others
    path = saved(tmp_path, "a.csv", content.encode("cp1252"))
    try:
        read = pairs(path)
    except UsageError as error:
        assert "is unclear" in str(error) and "--encoding" in str(error)
        read = pairs(path, encoding="cp1252")
    assert read[0] == (question, answer)


def test_the_encoding_flag_settles_it(tmp_path):
    path = saved(tmp_path, "a.csv", "prompt,response\nq,čaj\n".encode("cp1250"))
    assert pairs(path, encoding="windows-1250") == [("q", "čaj")]
    with pytest.raises(UsageError, match=r"line 2: .*--encoding"):
        pairs(path, encoding="utf-8")
    with pytest.raises(UsageError, match="--encoding klingon is not known"):
        pairs(path, encoding="klingon")


def test_utf8_whose_only_accent_is_the_replacement_character_is_utf8(tmp_path):
    assert pairs(saved(tmp_path, "a.csv", "prompt,response\nq,it\ufffds\n".encode())) == [("q", "it\ufffds")]


def test_a_stray_byte_in_utf8_spoils_only_its_row(tmp_path):
    path = saved(tmp_path, "a.jsonl", lines(ROWS).encode() + b'{"prompt": "q", "response": "\xff"}\n')
    with pytest.raises(UsageError, match=r"a\.jsonl, line 5: the response has a broken character"):
        pairs(path)
    assert pairs(path, skip_bad_rows=True) == PAIRS


SAVED_OTHERWISE = {
    "title.csv": "Questions, May 2024\nExported by Ann\n\n" + table(ROWS),
    "excel.csv": "sep=;\n" + table(ROWS, ";") + ";\n;\n",
    "pipes.csv": table(ROWS, "|"),
    "tabs.csv": table(ROWS, "\t"),
    "header.csv": table(ROWS).replace("prompt,response", " Prompt , RESPONSE "),
    "index.csv": table([{"": str(index), **row} for index, row in enumerate(ROWS)]),
    "joined.csv": table(ROWS[:2]) + "\n\ufeff" + table(ROWS[2:]),
    "mac.csv": table(ROWS).replace("\n", "\r"),
    "table.txt": table(ROWS),
    "lines.json": lines(ROWS),
    "lines.txt": lines(ROWS),
    "last comma.json": json.dumps(ROWS)[:-1] + ",\n]",
    "list.jsonl": json.dumps(ROWS, indent=1),
    "list by line.jsonl": "[\n" + ",\n".join(map(json.dumps, ROWS)) + "\n]",
    "gaps.jsonl": "\n \n" + lines(ROWS[:2]) + "\n{}\nnull\n\ufeff" + lines(ROWS[2:]).rstrip(),
    "commas.jsonl": lines(ROWS).replace("}\n", "},\n"),
    "mixed.jsonl": lines(row | {"meta": meta} for row, meta in zip(ROWS, ["a", ["b"], {"c": 1}, 2], strict=True)),
    "list or text.jsonl": lines([*ROWS[:3], {"prompt": ["None?"], "response": ["NA"]}]),
    "pandas.json": json.dumps({key: {str(n): row[key] for n, row in enumerate(ROWS)} for key in ROWS[0]}),
    "parquet.json": parquet(ROWS),
    "packed.jsonl": gzip.compress(lines(ROWS).encode()),
    "unpacked.jsonl.gz": lines(ROWS),
    "no extension": lines(ROWS),
    "Données [v2] #%&.JSONL" if os.name == "nt" else "Données [v2] *?#%&::.JSONL": lines(ROWS),
}


@pytest.mark.parametrize("name", SAVED_OTHERWISE)
def test_other_ways_to_save_the_same_rows(tmp_path, name):
    assert pairs(saved(tmp_path, name, SAVED_OTHERWISE[name])) == PAIRS


def test_spaces_are_padding_only_if_every_row_has_them(tmp_path):
    assert pairs(saved(tmp_path, "a.csv", 'prompt, response\nq, a\nr, "b, c"\n')) == [("q", "a"), ("r", "b, c")]
    assert pairs(saved(tmp_path, "b.csv", "prompt,response\nq, a\n")) == [("q", " a")]
    assert pairs(saved(tmp_path, "c.csv", "prompt, response\nq,a\nr, b\n")) == [("q", "a"), ("r", " b")]


def test_unquoted_files_keep_their_quotation_marks_and_commas(tmp_path):
    path = saved(tmp_path, "a.tsv", 'prompt\tresponse\n"Go" he said\ta\n"open\tb\nq\t5" nail\n')
    assert pairs(path) == [('"Go" he said', "a"), ('"open', "b"), ("q", '5" nail')]
    assert [one.text for one in examples(saved(tmp_path, "a.csv", "text\none, two\nthree\n"))] == ["one, two", "three"]


def test_json_numbers_stay_as_typed(tmp_path):
    typed = ["1.50", "1e5", "12345678901234567890123", "true", "0"]
    rows = [f'{{"prompt": "q", "response": {value}}}' for value in typed]
    for content in ("\n".join(rows), f"[{','.join(rows)}]"):
        assert pairs(saved(tmp_path, "a.json", content)) == [("q", value) for value in typed]


@pytest.mark.parametrize(
    "text",
    [
        "[Chapter 1]\n\nIt began.\n",
        "Text\nmore\n",
        "Question, my friend, is all.\nYes, it is.\n",
        "{curly} 1, 2\n3, 4\n",
    ],
)
def test_prose_is_not_taken_for_a_table_or_json(tmp_path, text):
    assert [one.text for one in examples(saved(tmp_path, "a.txt", text))] == [text]


GOOD = '{"prompt": "q", "response": "a"}\n'
BAD_ROWS = {
    "syntax.jsonl": (GOOD + '\n{"prompt": "q", "resp\n' + GOOD, "line 3: not valid JSON"),
    "first.jsonl": ('{"prompt": "q", "resp\n' + GOOD * 2, "line 1: not valid JSON"),
    "title.txt": ("My rows\n" + GOOD * 2, "line 1: not valid JSON"),
    "null.jsonl": ('{"prompt": "q", "response": NaN, "text": "t"}\n' + GOOD * 2, "line 1: .*null for 'response'"),
    "object.jsonl": (GOOD + '{"prompt": "q", "response": {"a": 1}}\n' + GOOD, "line 2: the response is .* not text"),
    "twice.jsonl": (GOOD + '{"prompt": "q", "prompt": "r", "response": "a"}\n' + GOOD, "line 2: .*two values"),
    "twice.json": (f'[{GOOD},{{"prompt": "q", "prompt": "r", "response": "a"}},{GOOD}]', "row 2: .*two values"),
    "number.jsonl": (GOOD + "5\n" + GOOD, "line 2: the row is 5"),
    "surrogate.jsonl": (GOOD + GOOD.replace('"a"', r'"\ud83d"') + GOOD, "line 2: .*broken character"),
    "list.json": (f'[\n{GOOD},\n{{"prompt": "q"}},\n{GOOD}]', "row 2: the shape of the row is not known"),
    "long.csv": ('prompt,response\nq,a\nq,"x\ny",z\nq,a\n', r"line 3: 3 cell\(s\) under 2 columns"),
    "short.csv": ("prompt,response\nq,a\nTotal\nq,a\n", r"line 3: 1 cell\(s\) under 2 columns"),
    "quote.csv": ('prompt,response\nq,"never closed\nq,a\nq,a\n', "line 2: a quotation mark is not closed"),
    "empty.csv": ("prompt,response\nq,a\n,a\nq,a\n", "line 3: the prompt is empty"),
}


@pytest.mark.parametrize("name", BAD_ROWS)
def test_a_bad_row_is_named_or_skipped_and_counted(tmp_path, name):
    content, message = BAD_ROWS[name]
    path = saved(tmp_path, name, content)
    with pytest.raises(UsageError, match=f"{name}, {message}.*--skip_bad_rows"):
        examples(path)
    rows = selection(path, skip_bad_rows=True)
    assert [example.messages for _, example in rows.examples()] == [chat("q", "a")] * 2
    assert rows.summary()["left_out"] == 1


BAD_FILES = {
    "cut.json": (f"[\n{GOOD},\n{GOOD}", "it ends too early"),
    "table.json": (table(ROWS), "line 1: not valid JSON"),
    "lines.csv": (lines(ROWS), "holds JSON, not a table"),
    "comma.json": (f"[\n{GOOD}{GOOD}]", "line 3: not valid JSON"),
    "two.csv": ("prompt,Prompt,response\na,b,c\n", "two columns are named 'prompt'"),
    "unknown.csv": ("foo;bar\n1;2\n", "'foo', 'bar'.*--prompt_column and --response_column.*--text_column"),
    "word.csv": ("sentence,kind\nhello,text\nbye,image\n", "'sentence', 'kind'"),
    "swapped.csv": ("prompt,response\nq,a\nresponse,prompt\na,q\n", "line 3: the header recurs in another order"),
    "cut.jsonl.gz": (gzip.compress(GOOD.encode() * 99)[:-9], "cannot be read"),
    "cut.parquet": (parquet(ROWS)[:-20], "cannot be read as Parquet"),
    "book.csv": (b"PK\x03\x04rest", "Excel workbook"),
    "pointer.parquet": ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "binary.txt": (b"abcd" + bytes(range(9)) * 99, "is not text"),
    "rows.yaml": ("- prompt: q\n  response: a\n", r"name it \.txt"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_named_with_the_cause(tmp_path, name):
    content, message = BAD_FILES[name]
    with pytest.raises(UsageError, match=f"{name}.*{message}"):
        examples(saved(tmp_path, name, content))


@pytest.mark.parametrize(
    "name, start", [("a.jsonl", GOOD + '{"text": "'), ("a.json", '[{"text": "'), ("a.csv", 'text\n"')]
)
def test_an_endless_row_is_refused_quickly_in_bounded_memory(tmp_path, name, start):
    # Joined gzip members are one stream: 1 GiB here.
    path = saved(tmp_path, name, gzip.compress(start.encode()) + gzip.compress(b"x" * 2**22) * 256)
    began = time.process_time()
    tracemalloc.start()
    try:
        with pytest.raises(UsageError, match=f"longer than the limit of {MAX_ROW_CHARACTERS:,}"):
            examples(path)
        assert tracemalloc.get_traced_memory()[1] < 8 * MAX_ROW_CHARACTERS
    finally:
        tracemalloc.stop()
    assert time.process_time() - began < 10


@pytest.mark.parametrize("depth", [MAX_NESTING, 200_000])
@pytest.mark.parametrize("layout", [GOOD + "{}\n", "[{}]"])
def test_nesting_has_a_limit(tmp_path, depth, layout):
    def file(depth):
        row = f'{{"prompt": "q", "response": "a", "meta": {"[" * depth}{"]" * depth}}}'
        return saved(tmp_path, "a.json", layout.replace("{}", row))

    assert pairs(file(MAX_NESTING - 1))[-1] == ("q", "a")
    with pytest.raises(UsageError, match=f"nested deeper than the limit of {MAX_NESTING}"):
        examples(file(depth))


def test_a_parquet_row_is_refused_before_it_is_unpacked(tmp_path):
    huge = pyarrow.table({"text": ["x" * (4 * MAX_ROW_CHARACTERS + 1)]})
    pyarrow.parquet.write_table(huge, tmp_path / "a.parquet", use_dictionary=False, write_statistics=False)
    with pytest.raises(UsageError, match="has rows over the limit"):
        examples(tmp_path / "a.parquet")


def test_messages_have_a_limit(tmp_path):
    with pytest.raises(UsageError, match=f"limit of {MAX_MESSAGES:,} messages"):
        examples(write_jsonl(tmp_path / "a.jsonl", [{"messages": chat(*"x" * (MAX_MESSAGES + 2))}]))


def test_a_caption_list_may_end_each_line_with_a_separator(tmp_path):
    (tmp_path / "a.csv").write_text('image,caption,\na.png,"A red, round table",\nb.png,A dog,\n')
    assert [row.captions for row in examples(tmp_path / "a.csv", images=True)] == [["A red, round table"], ["A dog"]]
