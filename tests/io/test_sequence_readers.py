"""Text, FASTA, lists of numbers and .npy."""

import gzip
import io
import subprocess
import sys

import numpy as np
import pytest
from Bio.Data import IUPACData

import hmmfix as hf
from hmmfix.io.source import read_string
from tests.reference import shared


@pytest.fixture
def file(tmp_path):
    def write(content, name="data.txt"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


def lists(data):
    return [sequence.tolist() for sequence in data.sequences]


TEXT = "Zoë's cat\n\nsat  down\n"
SAVED_AS = {
    "plain": lambda text: text.encode(),
    "byte-order mark and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "decomposed accents": lambda text: text.replace("ë", "e\u0308").encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-8-sig")),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_text_reads_the_same_however_it_was_saved(file, form):
    path = file(SAVED_AS[form](TEXT))
    assert lists(hf.read_data(path)) == [list(TEXT)]
    assert read_string(path) == TEXT
    assert lists(hf.read_text(path, words=True)) == [TEXT.split()]
    assert lists(hf.read_text(path, lines=True)) == [list("Zoë's cat"), list("sat  down")]
    by_line = hf.read_text(path, words=True, lines=True)
    assert (lists(by_line), by_line.names) == ([["Zoë's", "cat"], ["sat", "down"]], ["1", "3"])


def test_the_end_of_a_lone_line_is_no_symbol(file):
    assert lists(hf.read_text(file("abba\n"))) == [list("abba")]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_must_be_named(file, encoding):
    path = file(TEXT.encode(encoding))
    with pytest.raises(ValueError, match="--encoding"):
        hf.read_data(path)
    with pytest.raises(ValueError, match="--encoding"):
        read_string(path)
    assert lists(hf.read_text(path, encoding=encoding)) == [list(TEXT)]


def test_rare_words_share_a_label_that_unseen_ones_get_too(file):
    data = hf.read_text(file("a b a c a b d"), words=True).with_commonest(2)
    assert lists(data) == [["a", "b", "a", "<unknown>", "a", "b", "<unknown>"]]
    assert data.alphabet.encode(["zebra"]).tolist() == [2]


FASTA = ">one first record\nACGTN\nacgtRy-\n\n>empty\n>three\nGG CC\n"


@pytest.mark.parametrize("form", SAVED_AS)
def test_nucleotides_are_upper_case_with_ambiguity_codes_missing(file, form):
    data = hf.read_data(file(SAVED_AS[form](FASTA)))
    assert data.names == ["one", "empty", "three"]
    assert lists(data) == [[*"ACGT", None, *"ACGT", None, None, None], [], list("GGCC")]
    assert data.codes[0].dtype == np.int8


def test_standard_input_may_be_gzipped(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(gzip.compress(FASTA.encode()))))
    assert hf.read_data("-").lengths.tolist() == [12, 0, 4]


def test_proteins_keep_their_letters_and_rna_its_u(file):
    assert lists(hf.read_fasta(file(">p\nMNKrwXE*\n"))) == [[*"MNKRW", None, *"E*"]]
    assert lists(hf.read_fasta(file(">p\nGATTANA\n"), molecule="protein")) == [list("GATTANA")]
    assert hf.read_fasta(file(">r\nACUU\n")).alphabet.labels == tuple("ACGU")


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (">a\nACGTACGTACGT\n>b\nACGTE\n", "x.fa", "record b, position 5: 'E'"),
        (">a\nACGT\nAC7T\n", "x.fa", "record a, position 7: '7'"),
        ("ACGT\n>a\nACGT\n", "x.fa", "must begin with '>'"),
        (gzip.compress(FASTA.encode() * 99, mtime=0)[:-12], "x.fa.gz", "cut short"),
        ("", "x.txt", "no observations"),
        ("1 2\n3 4\n", "x.txt", "--whole .* --lines .* --vectors"),
        ("1,5\n2,5\n", "x.txt", "line 1: '1,5' may be one number or several"),
        ("count\n13\n14\n8\n", "x.txt", "line 1: 'count' is not a number"),
        ("1\n2\n\ninf\n", "x.txt", "line 4: the value is infinite"),
        (b"PK\x03\x04", "x.xlsx", "damaged, locked or not a workbook"),
        ("@r\nACGT\n+\nII\n", "x.fq", "record 1 is not FASTQ"),
        (">p\nMKVHSWYD\n", "x.fa", "may be amino acids or ambiguous bases"),
        ("1 2", "x.npy", "damaged"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(file, content, name, message):
    with pytest.raises(ValueError, match=message):
        hf.read_data(file(content, name))


@pytest.mark.parametrize(
    "content", ["13 1.5 nan -8 \n", "13\n1.5\nNA\n-8", "13, 1.5, NaN, \u22128", "# counts\n[13,1.5,nan,-8e0]"]
)
def test_a_list_of_numbers_in_any_spelling(file, content):
    np.testing.assert_equal(lists(hf.read_data(file(content))), [[13, 1.5, np.nan, -8]])


def test_lines_of_numbers_are_read_as_asked(file):
    path = file("1 2\n3 4\n")
    assert lists(hf.read_numbers(path, lines=False)) == [[1, 2, 3, 4]]
    assert lists(hf.read_numbers(path, lines=True)) == [[1, 2], [3, 4]]
    assert lists(hf.read_numbers(path, vectors=True)) == [[[1, 2], [3, 4]]]
    assert lists(hf.read_numbers(file("1,5\n2,25\n"), decimal=",")) == [[1.5, 2.25]]


def test_decimal_commas_in_a_list_parted_by_commas(file):
    assert lists(hf.read_numbers(file("1,5, 2,25, 3,\n"), decimal=",")) == [[1.5, 2.25, 3]]


def test_a_spreadsheets_gap_or_error_is_no_comment(file):
    np.testing.assert_equal(lists(hf.read_data(file("#counts\n1\n#N/A\n3\n"))), [[1, np.nan, 3]])
    with pytest.raises(ValueError, match="line 2: '#DIV/0!' is not a number"):
        hf.read_data(file("1\n#DIV/0!\n3\n"))


def test_long_runs_of_digits_are_symbols(file):
    assert hf.read_data(file("31511624644664424531\n13216311641521336251\n")).reading.format == "text"
    assert lists(hf.read_data(file("110\n10\n"), hf.Reading(lines=True))) == [list("110"), list("10")]


def test_npy_shapes(tmp_path):
    def read(array, **settings):
        np.save(tmp_path / "x.npy", array)
        return hf.read_npy(tmp_path / "x.npy", **settings).sequences

    cube = np.arange(24).reshape(2, 4, 3)
    np.testing.assert_equal(read(cube), list(cube))
    np.testing.assert_equal(read(cube[0].astype(">f4")), [cube[0]])
    np.testing.assert_equal(read(cube[0], lines=True), list(cube[0]))
    np.testing.assert_equal(read(cube[0, :, :1]), [cube[0, :, 0]])
    assert read(np.array(["up", "down"]))[0].tolist() == ["up", "down"]
    with pytest.raises(ValueError, match="--lines"):
        read(cube[0])
    with pytest.raises(ValueError, match="allow_pickle"):
        read(np.array([{}], object))


def test_real_files_have_their_published_sizes():
    orchids = hf.read_data(shared("data/ls_orchid.fasta"))
    assert (len(orchids.names), orchids.num_steps - orchids.num_observations) == (94, 541)
    assert hf.read_data(shared("data/lambda_virus.fa")).num_steps == 48_502
    assert hf.read_data(shared("data/earthquakes.txt")).num_steps == 107
    plays = hf.read_data(shared("data/tinyshakespeare.txt"))
    assert (plays.num_steps, len(plays.alphabet)) == (1_115_394, 65)


def test_reading_a_text_loads_no_heavy_library(file):
    code = "import sys, hmmfix; hmmfix.read_data(sys.argv[1]); print({'jax', 'pyarrow'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code, file(TEXT)], text=True).strip() == "set()"


@pytest.mark.parametrize("text", ["4,,,6,,\n", "4, , , 6", "4;;;6"])
def test_an_empty_entry_in_a_list_is_a_missing_step(tmp_path, text):
    (tmp_path / "list.txt").write_text(text)
    np.testing.assert_array_equal(hf.read_numbers(tmp_path / "list.txt").sequences[0], [4, np.nan, np.nan, 6])


def test_lists_on_one_line_are_not_run_together(file):
    path = file("[[1, 2], [3, 4]]")
    for settings in ({}, {"lines": True}, {"vectors": True}):
        with pytest.raises(ValueError, match="line 1: it has several lists"):
            hf.read_numbers(path, **settings)
    assert lists(hf.read_numbers(path, lines=False)) == [[1, 2, 3, 4]]
    assert lists(hf.read_numbers(file("[[1, 2],\n [3, 4]]"), lines=True)) == [[1, 2], [3, 4]]


def test_one_row_of_reals_is_not_taken_for_one_step(tmp_path):
    np.save(tmp_path / "x.npy", [[0.5, 1.5, 2.5]])
    with pytest.raises(ValueError, match="--lines"):
        hf.read_npy(tmp_path / "x.npy")
    assert lists(hf.read_npy(tmp_path / "x.npy", lines=True)) == [[0.5, 1.5, 2.5]]


def test_utf16_that_also_decodes_as_utf8_is_no_text_to_train_on(file):
    with pytest.raises(ValueError, match="NUL bytes"):
        read_string(file("plain".encode("utf-16-le")))


def test_a_list_with_points_between_thousands_is_asked_about(file):
    with pytest.raises(ValueError, match=r"line 2: '1\.200' may be 1\.200 or 1200"):
        hf.read_data(file("14\n1.200\n"))
    assert lists(hf.read_numbers(file("14\n1.200\n"), decimal=",")) == [[14, 1200]]
    assert lists(hf.read_numbers(file("14, 1.250"))) == [[14, 1.25]]


def test_a_proteins_alphabet_has_all_twenty_and_no_ambiguity_code(file):
    data = hf.read_fasta(file(">p\nMKEBZJX\n"))
    assert (data.alphabet.labels, data.num_observations) == (tuple(IUPACData.protein_letters), 3)


GENBANK = """LOCUS       one                       12 bp    DNA     linear   PHG 01-JAN-2020
ACCESSION   X1
VERSION     X1.2
FEATURES             Location/Qualifiers
ORIGIN
        1 acgtnacgta cg
//
"""
FASTQ = "@X1.2 a read\nACGTNACGTACG\n+\n@IIIIIIIIII>\n"


@pytest.mark.parametrize("form", SAVED_AS)
@pytest.mark.parametrize(
    ("content", "name"), [(GENBANK, "x.gb"), (GENBANK, "x"), (FASTQ, "x.fastq"), (FASTQ, "x")]
)
def test_genbank_and_fastq_records(file, form, content, name):
    data = hf.read_data(file(SAVED_AS[form](content * 2), name))
    assert (data.names, lists(data)) == (["X1.2"] * 2, [[*"ACGT", None, *"ACGTACG"]] * 2)


def test_a_genbank_record_that_is_cut_short_is_refused(file):
    with pytest.raises(ValueError, match="record 1 is not GenBank"):
        hf.read_data(file(GENBANK[:-8], "x.gb"))


def test_several_files_share_an_alphabet(file):
    data = hf.read_data([file("abba", "a.txt"), file("cab", "b.txt")])
    assert (data.names, lists(data)) == (["a", "b"], [list("abba"), list("cab")])
    assert data.place(5).endswith("b.txt, position 2")
    assert lists(hf.read_data([file(">d\nAT", "d.fa"), file("@r\nUG\n+\nII", "r.fq")])) == [
        ["A", "T"],
        ["T", "G"],
    ]
    with pytest.raises(ValueError, match="must be alike"):
        hf.read_data([file("abba", "a.txt"), file(">d\nAT", "d.fa")])
