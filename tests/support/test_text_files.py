"""Text as editors save it, and names as terminals must not obey them."""

import io
import random
import zipfile

import pytest

from refimpl import KVFlashError
from refimpl.support.display import note
from refimpl.support.text_files import decoded, read_text

PROSE = [
    "The harbour opens at nine.\r\nBring a coat.\r\n",
    "Le café coûte 3 € — très cher, n\N{RIGHT SINGLE QUOTATION MARK}est-ce pas ?\n",
    "ท่าเรือเปิดเวลาเก้าโมงเช้า กรุณานำเสื้อกันฝนมาด้วย\n",
    "बंदरगाह नौ बजे खुलता है।\n",
    "港口九点开放。请带上外套。\n",
    "Порт открывается в девять.\n",
    "Why?\n",
]
SHORT = ["a", "1+1=?\n", "£5\n", "¿Qué?\n", "café", "Größe\n", "“Hi”\r\n", "20°C?\n", "\x1b[31mred\x1b[0m\n", "BMW"]
SHORT += ["สวัสดี"]


def word_file():
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("word/document.xml", "<w:t>The harbour opens at nine.</w:t>")
    return data.getvalue()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252", "utf-16-le", "utf-16-be"])
def test_text_reads_as_it_was_written(encoding):
    texts = PROSE + SHORT if encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32") else PROSE
    texts = [text for text in texts if text.encode(encoding, "ignore").decode(encoding) == text]
    assert [decoded(text.encode(encoding), "it") for text in texts] == texts


@pytest.mark.parametrize(
    "data",
    [
        b"%PDF-1.4\n1 0 obj<</Type/Catalog>>endobj\n%%EOF",
        word_file(),
        b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(504),
        random.Random(0).randbytes(4000),
        bytes(100),
        b"%PDF-1.7\n%\xe2\xe3\xcf\xd3\n",
    ],
    ids=["pdf", "docx", "doc", "noise", "zeros", "binary pdf"],
)
def test_what_is_not_plain_text_is_refused(data):
    with pytest.raises(KVFlashError, match="report is not plain text"):
        decoded(data, "report")


LEGACY = {
    "cp1251": "Совещание переносится на четверг, на десять часов утра. Просьба подготовить отчёты.\n",
    "koi8-r": "Совещание переносится на четверг, на десять часов утра. Просьба подготовить отчеты.\n",
    "cp1250": "Szanowni Państwo, spotkanie zostało przełożone na czwartek. Proszę przygotować sprawozdania.\n",
    "gbk": "会议改到星期四上午十点举行。请各位提前准备好工作报告。谢谢大家的配合。\n",
    "euc-kr": "회의가 목요일 오전 열 시로 변경되었습니다. 보고서를 미리 준비해 주시기 바랍니다.\n",
    "shift_jis": "会議は木曜日の午前十時に変更になりました。資料を準備してください。\n",
}


@pytest.mark.parametrize(("encoding", "text"), LEGACY.items(), ids=LEGACY)
def test_a_legacy_encoding_is_read_and_the_guess_is_said_aloud(caplog, encoding, text):
    assert decoded(text.encode(), "clean") == decoded(text.encode(encoding), "old") == text
    (record,) = caplog.records
    assert record.getMessage().startswith("old is not UTF-8, so it is read as ")


@pytest.mark.parametrize(
    "text", ["", "-\b/\bdone", "8=FIX.4.2\x019=65\x01" * 5, "a\x1fb\x1e", "End.\x1a", "GIF89a is old."]
)
def test_valid_utf_8_is_text_whatever_it_looks_like(text):
    assert decoded(text.encode(), "it") == text


def test_reading_stops_at_the_limit(tmp_path):
    (path := tmp_path / "text").write_bytes(b"a\r\nb")
    assert read_text(str(path), most_bytes=4) == "a\nb"
    for endless in (str(path), "/dev/zero"):
        with pytest.raises(KVFlashError, match="too long"):
            read_text(endless, most_bytes=3)


def test_no_name_is_echoed_with_its_escape_codes(kvflash, capsys):
    note("é\x1b[2J\x9b\n")
    assert capsys.readouterr().err == "é\\x1b[2J\\x9b\n\n"
    for arguments in (["plan", "\x1b[2J"], ["plan", "model", "\x1b[2J"], ["check", "\x1b[2J"]):
        status, _, error = kvflash(*arguments)
        assert status == 2 and "\\x1b[2J" in error and "\x1b" not in error
