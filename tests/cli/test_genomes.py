"""From genomic files to BED, whose coordinates are worked out by hand."""

import json
from pathlib import Path

import numpy as np
import pytest

import hmmfix as hf
from tests.reference import shared

CHAIN = {"initial": [0.5, 0.5], "transition": [[0.5, 0.5], [0.5, 0.5]]}
EMISSIONS = {
    "depth": {"family": "gaussian", "means": [0, 9], "covariances": [1, 1]},
    "dna": {"family": "categorical", "probs": [[0.4, 0.1, 0.1, 0.4]] * 2, "alphabet": "ACGT"},
    "marks": {"family": "bernoulli", "probs": [[0.1, 0.1], [0.9, 0.5]], "names": ["CTCF", "H3K4me3"]},
}
BINS = [("chr2", 5000, 0), ("chr2", 5200, 0), ("chr2", 5400, 9), ("chr2", 9000, 9), ("chrX", 0, 9)]
RUNS = ["chr2 5000 5400 0", "chr2 5400 5600 1", "chr2 9000 9200 1", "chrX 0 200 1"]


def table(header, row="{0}\t{1}\t{2}\t{3}\n", first=0, bins=BINS):
    return header + "".join(row.format(chrom, start + first, start + 200, x) for chrom, start, x in bins)


FIXED = "fixedStep chrom={} start={} step=200 span=200\n"
VARIABLE = "variableStep chrom={} span=200\n"
SAME = {
    "t.tsv --column depth --group chrom --order-by start": table("chrom\tstart\tend\tdepth\n"),
    "t.tsv --column depth": table("#Chr\tchromStart\tchromEnd\tdepth\n"),
    "t.tsv --column depth --one-based": table("seqnames\tstart\tend\tdepth\n", first=1),
    "t.bed --column column4 --coordinates column1,column2,column3": table(""),
    "t.bedgraph": table("browser hide all\ntrack type=bedGraph\n# depth\n"),
    "t.bg": table("", "{0} {1} {2} {3}\r\n", bins=[BINS[i] for i in (3, 4, 0, 2, 1)]),
    "t.bdg --bin-size 200": "chr2 5000 5400 0\nchr2 5400 5600 9\nchr2 9000 9200 9\nchrX 0 200 9\n",
    "t.wig": FIXED.format("chr2", 5001)
    + "0\n0\n9\n"
    + VARIABLE.format("chr2")
    + "9001 9\n"
    + FIXED.format("chrX", 1)
    + "9",
}


@pytest.fixture(autouse=True)
def models(hmmfix):
    for name, emission in EMISSIONS.items():
        chain = {"initial": [1, 0], "transition": [[1, 0], [0, 1]]} if name == "dna" else CHAIN
        Path(f"{name}.json").write_text(json.dumps(chain | {"emission": emission}))


@pytest.fixture
def bed(hmmfix):
    def decode(model, arguments, content=None, fails=None):
        if content is not None:
            Path(arguments.split()[0]).write_text(content)
        hmmfix(f"decode {model}.json {arguments} -o out.bed", fails=fails)
        assert Path("out.bed").exists() == (fails is None)
        return (
            None
            if fails
            else [" ".join(line.split("\t")) for line in Path("out.bed").read_text().splitlines()]
        )

    return decode


@pytest.mark.parametrize("arguments", SAME)
def test_bed_holds_true_coordinates(bed, arguments):
    assert bed("depth", arguments, SAME[arguments]) == RUNS


def test_a_tracks_tables_hold_its_coordinates(hmmfix):
    Path("t.wig").write_text(SAME["t.wig"])
    assert hmmfix("decode depth.json t.wig").out.split()[:2] == [
        "chrom,start,end,value,state",
        "chr2,5000,5200,0,0",
    ]
    assert hmmfix("decode depth.json t.wig --segments").out.split()[1:] == [r.replace(" ", ",") for r in RUNS]


def test_bed_leaves_out_long_runs_of_n_and_bridges_short_ones(bed):
    record = "N" * 100 + "AC" + "N" * 99 + "GT" + "n" * 2000 + "A" + "N" * 150
    assert bed("dna", "g.fa", f">NC_1.1\n{record}\n>b|2\nAU\n") == [
        "NC_1.1 100 203 0",
        "NC_1.1 2203 2204 0",
        "b|2 0 2 0",
    ]


@pytest.mark.parametrize(
    ("model", "arguments", "content", "cause"),
    [
        *(
            ("dna", "g.fa", f">{name}\nAC\n", "cannot name a chromosome")
            for name in ("#1", "=A1", "-x", "track", "é")
        ),
        ("dna", "g.fa", ">a 1\nAC\n>a 2\nAC\n", "2 sequences in g.fa are named 'a'"),
        ("dna", "g.txt --lines", "AC\nGT\n", "no genomic coordinates"),
        ("depth", "n.txt", "0 9 9", "no genomic coordinates"),
        ("depth", "t.csv --column x --order-by t", "t,x\n5,0\n6,9\n", "no columns chrom, start and end"),
        ("depth", "t.csv --column x", "chrom,start,end,x\nmy chr,0,5,9\n", "cannot name a chromosome"),
        ("depth", "t.csv --column x", "chrom,start,end,x\nc,0.5,5,9\n", "line 2: a coordinate must be"),
        ("depth", "t.bg", "c 0 10 1\nc 5 15 2\n", "line 2: the interval overlaps"),
        ("depth", "t.bg", "c 0 10 1\nc 10 20\n", "line 2: it has 3 fields"),
        ("depth", "t.bg", "track a\nc 0 10 1\ntrack b\nc 10 20 1\n", "several tracks"),
        ("depth", "t.wig", "fixedStep chrom=c start=0\n1\n", "line 1: it needs"),
        ("depth", "t.wig", "variableStep chrom=c\n0 1\n", "line 2: the coordinates cover no base"),
        ("marks", "a_binary.txt", "a\tc\nCTCF\tH3K4me3\n0\t1\n0\t3\n", "line 4: a mark must be"),
    ],
)
def test_what_bed_cannot_hold_truly_is_refused(bed, model, arguments, content, cause):
    bed(model, arguments, content, fails=cause)


def test_records_of_one_name_in_two_files_are_refused(bed):
    Path("b.fa").write_text(">chr1\nAC\n")
    bed("dna", "a.fa b.fa", ">chr1\nGT\n", fails="are named 'chr1'")


def test_chromhmm_marks_are_found_by_name_and_cell_types_told_apart(bed):
    Path("A_c_binary.txt").write_text("A\tc\nCTCF\tH3K4me3\n0\t0\n1\t0\n1\t2\n")
    Path("B_c_binary.txt").write_text("B\tc\nH3K4me3\tCTCF\n0\t1\n2\t2\n0\t0\n")
    assert bed("marks", "A_c_binary.txt") == ["c 0 200 0", "c 200 600 1"]
    assert bed("marks", "A_c_binary.txt --bin-size 50") == ["c 0 50 0", "c 50 150 1"]
    both = ["c 0 200 0:A_c", "c 0 200 1:B_c", "c 200 600 1:A_c", "c 400 600 0:B_c"]
    assert bed("marks", "A_c_binary.txt B_c_binary.txt") == both


def test_a_protein_model_takes_any_amino_acid_and_any_peptide(hmmfix):
    Path("a.fa").write_text(">one\nMKVLEFPQILEFPQMKV\n")
    hmmfix("fit a.fa --states 1 -o m.json")
    Path("m.json").write_text(json.dumps(json.loads(Path("m.json").read_text()) | {"reading": {}}))
    Path("b.fa").write_text(">two\nMKVXWB\n")
    found = hmmfix("score m.json b.fa --json")
    assert (found["num_observations"], found["num_missing"], found["num_impossible"]) == (4, 2, 0)


@pytest.mark.slow
def test_real_tracks_have_their_published_sizes():
    cells = hf.read_data([shared(f"data/{cell}_chr11_binary.txt.gz") for cell in ("GM12878", "K562")])
    assert (cells.names, len(cells.columns)) == (["GM12878_chr11", "K562_chr11"], 10)
    assert cells.lengths.tolist() == [672_261] * 2
    wig = shared("data/tumour.wig")
    np.testing.assert_array_equal(hf.read_data(wig).sequences[0], np.loadtxt(wig, skiprows=1))


def test_a_pile_of_reads_does_not_flatten_a_tracks_plot(hmmfix, monkeypatch):
    figures = []
    monkeypatch.setattr(hf.plots, "save_figure", lambda figure, _: figures.append(figure))
    Path("t.wig").write_text(FIXED.format(6, 1) + "0\n9\n" * 300 + "5000\n")
    hmmfix("decode depth.json t.wig -o t.bed --plot t.png")
    low, high = figures[0].axes[0].get_ylim()
    assert low < 0 and 9 < high < 20
