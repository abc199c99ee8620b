import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sm_launch.entry_points.data import DataError
from sm_launch.entry_points.data.examples import Reader

LINES = ["A café – “quoted”, 5 €", "NA", "the last\tline"]
TEXT = f"{LINES[0]}\n\n  {LINES[1]} \n \t\n{LINES[2]}"


def read_lines(path):
    return (example.text for example in Reader(path, "mlm"))


def read(folder, content, name="text.txt"):
    (folder / name).write_bytes(content)
    return list(read_lines(folder / name))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_each_way_of_saving_gives_the_same_lines(tmp_path, encoding, newline):
    content = TEXT.replace("\n", newline).encode(encoding)
    assert read(tmp_path, content) == LINES
    assert read(tmp_path, gzip.compress(content), "text.txt.gz") == LINES


@given(
    lines=st.lists(st.text(st.characters(categories=("L", "N", "P", "S")), min_size=1), min_size=1),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_any_text_comes_back(tmp_path_factory, lines, encoding):
    assert read(tmp_path_factory.getbasetemp(), "\r\n".join(lines).encode(encoding)) == lines


def test_files_that_were_joined_keep_their_text(tmp_path):
    content = "é one\n".encode("utf-8-sig") + "é two\n".encode("utf-8-sig") + "é three\n\x1a".encode()
    assert read(tmp_path, content) == ["é one", "é two", "é three"]


def test_a_folder_is_read_in_order_without_its_hidden_files(tmp_path):
    for name in ("b.txt", "a/z", "a/deep/y.md", ".hidden", ".git/config", "Thumbs.db", "__MACOSX/b.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "empty.txt").touch()
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    assert list(read_lines(tmp_path)) == ["a/deep/y.md", "a/z", "b.txt"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "a.txt holds no text"),
        ("a.txt", b" \n\r\n", "a.txt holds no text"),
        ("a.txt", b"one\n\ntwo\x00\x01\n", "a.txt, line 3 is binary"),
        ("a.txt", "été\nnaïve\n".encode() + "café".encode("cp1252"), "a.txt, line 3 has a byte that is not utf-8"),
        ("a.txt", "naïve café".encode()[:-1], "a.txt, line 1 has a byte that is not utf-8"),
        ("a.txt", "one\ntwo".encode("utf-16")[:-1], "a.txt cannot be read after line 1"),
        ("a.gz", gzip.compress(b"one\n" * 50)[:-6], "a.gz cannot be read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_text_is_refused_by_name(tmp_path, name, content, message):
    with pytest.raises(DataError, match=message):
        read(tmp_path, content, name)


def test_a_missing_path_and_a_dead_link_are_named(tmp_path):
    with pytest.raises(DataError, match="nowhere does not exist"):
        list(read_lines(tmp_path / "nowhere"))
    (tmp_path / "link.txt").symlink_to(tmp_path / "nowhere")
    with pytest.raises(DataError, match=r"link\.txt cannot be read: No such file"):
        list(read_lines(tmp_path))


def test_wikitext_gives_its_paragraphs_and_headings(public_data):
    assert sum(1 for _ in read_lines(public_data / "wikitext2-valid.txt")) == 2461
