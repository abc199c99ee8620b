import sys

import pytest

from sm_launch.entry_points.data.charsets import decode

TEXTS = [
    ("cp1252", "Die Überweisung dauert zu lange", "Verzögerung"),
    ("cp1252", "Ma carte a été avalée", "détresse"),
    ("cp1252", "¿Dónde está mi reembolso?", "devolución"),
    ("cp1252", "I don’t see why it costs £5 – or more", "fee"),
    ("cp1252", "It costs £5", "fee"),
    ("cp1252", "A naïve question", "other"),
    ("cp1252", "Only ½ of the piñata came", "delivery"),
    ("cp1250", "Zgubiłem kartę w podróży", "błąd"),
    ("cp1251", "Я потерял свою карту", "карта"),
    ("cp1253", "Έχασα την κάρτα μου", "κάρτα"),
    ("cp1254", "Ödeme başarısız oldu", "ödeme"),
    ("shift_jis", "カードをなくしました", "紛失"),
    ("gbk", "我的银行卡丢了，请帮我挂失", "挂失"),
]
RARE = [
    ("mac_roman", "I don’t see the café", "dépense"),
    ("cp850", "Größe falsch", "Größe"),
    ("iso2022_jp", "紛失", "a"),
]


def table(encoding, text, label):
    return f"text,label\nfine,ok\n{text},{label}\n".encode(encoding)


@pytest.mark.parametrize(("encoding", "text", "label"), TEXTS)
def test_a_code_page_is_guessed_and_a_line_is_shown(read, encoding, text, label):
    reader = read("a.csv", table(encoding, text, label))
    assert reader.pairs[1] == (text, label)
    (warning,) = reader.warnings
    assert warning in reader.notes
    for told in ("Guessed the encoding", f"{text},{label}", "--hp encoding=NAME"):
        assert told in warning


@pytest.mark.parametrize(("encoding", "text", "label"), TEXTS + RARE)
def test_the_option_settles_it_and_leaves_utf_8_alone(read, monkeypatch, encoding, text, label):
    monkeypatch.setitem(sys.modules, "chardet", None)
    for saved in (encoding, "utf-8"):
        reader = read("a.csv", table(saved, text, label), encoding=encoding)
        assert (reader.pairs[1], reader.warnings) == ((text, label), [])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_unicode_is_no_guess(read, encoding):
    content = table(encoding, "紛失 é", "a")
    assert not read("a.csv", content).warnings
    assert decode(content)[0] == content.decode(encoding)


def test_the_first_accent_and_the_damage_may_come_late(read, refusal):
    plain = ("a line of plain words " * 50 + "\n") * 300
    reader = read("a.txt", (plain + "Zgubiłem kartę w podróży\n").encode("cp1250"), "mlm")
    assert reader.examples[-1].text == "Zgubiłem kartę w podróży"
    assert "Zgubiłem kartę" in reader.said
    damaged = ("café\n" + plain).encode() + b"caf\xc3 noir\n"
    assert "line 302 has a byte that is not utf-8 in 'caf? noir'" in refusal("a.txt", damaged, "mlm")


def test_a_refusal_says_that_the_encoding_was_a_guess(refusal):
    content = "text,Gebühr\nzu hoch,ja\n".encode("cp850")
    assert "Its encoding was guessed" in refusal("a.csv", content, label_column="Gebühr")


def test_an_unknown_encoding_and_a_missing_library_are_named(refusal, monkeypatch):
    assert "'ansi-ish' is no encoding" in refusal("a.csv", "text,label\na,b", encoding="ansi-ish")
    monkeypatch.setitem(sys.modules, "chardet", None)
    assert "Set --hp encoding=NAME" in refusal("a.csv", table(*TEXTS[0]))
