import re
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpulane.gpu import names
from gpulane.gpu.card import Gpu
from gpulane.gpu.catalogue import (
    cards,
    from_label,
    identify,
    is_known_word,
    model_matches,
    model_pattern,
)

NAMES = {
    "Tesla T4": "T4",
    "nvidia-tesla-t4": "T4",
    "Tesla-T4-SHARED": "T4",
    "NVIDIA T400 4GB": "T400-4GB",
    "Tesla K40m": "K40",
    "Tesla K20Xm": "K20X",
    "NVIDIA A10": "A10",
    "NVIDIA A10G": "A10G",
    "NVIDIA A10-4Q": "A10-4GB",
    "a100": "A100-40GB",
    "a100_80gb": "A100-80GB",
    "a100-80": "A100-80GB",
    "NVIDIA A100-SXM4-40GB": "A100-40GB",
    "NVIDIA-A100-SXM4-80GB": "A100-80GB",
    "NVIDIA A100 80GB PCIe": "A100-80GB",
    "NVIDIA A100-PG509-200": "A100-40GB",
    "v100s": "V100S",
    "Tesla V100-SXM2-32GB-LS": "V100-32GB",
    "nvidia_h100_80gb_hbm3": "H100-80GB",
    "NVIDIA H100 PCIe": "H100-80GB",
    "NVIDIA H100 NVL": "H100-94GB",
    "NVIDIA H200 NVL": "H200",
    "NVIDIA GH200 480GB": "GH200-96GB",
    "NVIDIA GH200 144G HBM3e": "GH200-144GB",
    "NVIDIA L4": "L4",
    "NVIDIA L40": "L40",
    "l40s": "L40S",
    "rtx2080ti": "RTX 2080 Ti",
    "2080_ti": "RTX 2080 Ti",
    "GeForce RTX 2080": "RTX 2080",
    "NVIDIA GeForce RTX 4070 Ti SUPER": "RTX 4070 Ti SUPER",
    "Quadro RTX 6000": "RTX 6000",
    "a6000": "RTX A6000",
    "NVIDIA RTX 6000 Ada Generation": "RTX 6000 Ada",
    "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition": "RTX PRO 6000",
    "TITAN X (Pascal)": "TITAN X Pascal",
    "GeForce GTX TITAN X": "GTX TITAN X",
    "GRID A100X-40C": "A100-40GB",
    "GRID A100D-80C": "A100-80GB",
    "GRID A100DX-2-20C": "A100-20GB",
    "GRID V100DX-32Q": "V100-32GB",
    "GRID RTX6000P-24Q": "RTX 6000",
    "NVIDIA H100XM-80C": "H100-80GB",
    "NVIDIA H100L-94C": "H100-94GB",
    "NVIDIA H200X-1-18CME": "H200-18GB",
    "NVIDIA RTX Pro 6000 Blackwell DC-4-96Q": "RTX PRO 6000",
    "NVIDIA RTX PRO 4000 Blackwell SFF Edition": "RTX PRO 4000 SFF",
    "NVIDIA RTX 6000D": "RTX 6000D",
    "NVIDIA GeForce RTX 5090 D v2": "RTX 5090 D v2",
    "NVIDIA RTX 2000E Ada Generation": "RTX 2000E Ada",
    "NVIDIA A10M": "A10M",
    "NVIDIA PG509-210": "A100-80GB",
    "NVIDIA PG506-232": "PG506-232",
    "NVIDIA H20-3e": "H20-141GB",
    "NVIDIA GB300": "GB300-288GB",
    "1g.10gb": "1g.10gb",
    "NVIDIA A100-SXM4-40GB MIG 3g.20gb": "3g.20gb",
    "NVIDIA-A100-SXM4-80GB-MIG-1g.10gb": "1g.10gb",
    "NVIDIA H200 MIG 1c.3g.71gb": "1c.3g.71gb",
    "NVIDIA GeForce RTX 4090 Laptop GPU": None,
    "NVIDIA GeForce RTX 2080 ...": None,
    "NVIDIA X900-SXM7-300GB": None,
    "Quadro 6000": None,
    "gpu": None,
}


@pytest.mark.parametrize(("name", "canonical"), NAMES.items())
def test_identifies_names_and_labels(name, canonical):
    card = identify(name)
    assert (card and card.name) == canonical


def test_memory_settles_a_size_that_the_name_leaves_open():
    assert identify("a100", 81920).name == "A100-80GB"
    assert identify("NVIDIA GB300", 256703).name == "GB300-252GB"
    assert grep(model_pattern(["GB300-252GB"]), ["NVIDIA GB300"])
    big = Gpu(name="NVIDIA GeForce RTX 4060 Ti", memory_mib=16380)
    assert model_matches("RTX 4060 Ti 16GB", big)
    assert not model_matches("RTX 4060 Ti 8GB", big)
    assert model_matches("A100-80GB", Gpu(name="a100", memory_mib=81920))
    assert not model_matches("A100-40GB", Gpu(name="a100", memory_mib=81920))


def test_a_label_gives_only_what_it_surely_tells():
    assert from_label("v100") == Gpu(name="v100", memory_mib=16384, capability="7.0")
    assert from_label("1g.10gb") == Gpu(name="1g.10gb", memory_mib=9728)
    assert from_label("volta") == Gpu(name="volta", capability="7.0")
    assert from_label("ampere") == Gpu(name="ampere")
    assert from_label("fast") == Gpu(name="fast")


@pytest.mark.parametrize(
    ("model", "yes", "no"),
    [
        ("L4", ["NVIDIA L4", "nvidia-l4"], ["NVIDIA L40", "NVIDIA L40S"]),
        ("a10", ["NVIDIA A10"], ["NVIDIA A100-SXM4-40GB", "NVIDIA A10G", "NVIDIA RTX A1000"]),
        ("A100", ["A100-PCIE-40GB", "a100_80gb"], ["A100-SXM4-40GB MIG 1g.5gb", "a100_1g.5gb"]),
        ("A100-80GB", ["NVIDIA A100 80GB PCIe", "a100-80"], ["NVIDIA A100-SXM4-40GB", "a100"]),
        ("A100-40GB", ["NVIDIA A100-SXM4-40GB", "a100"], ["NVIDIA A100-SXM4-80GB"]),
        ("A100-PCIE-80GB", ["NVIDIA A100 80GB PCIe"], ["NVIDIA A100-SXM4-80GB"]),
        ("H100-80GB", ["NVIDIA H100 PCIe", "NVIDIA H100 80GB HBM3"], ["NVIDIA H100 NVL"]),
        ("H100 SXM", ["NVIDIA H100 80GB HBM3"], ["NVIDIA H100 PCIe"]),
        ("H200", ["NVIDIA H200 NVL"], ["NVIDIA GH200 480GB"]),
        ("T4-16GB", ["Tesla T4"], ["NVIDIA T400"]),
        ("rtx2080", ["GeForce RTX 2080"], ["GeForce RTX 2080 Ti", "GeForce RTX 2080 SUPER"]),
        ("RTX 6000", ["Quadro RTX 6000"], ["NVIDIA RTX 6000 Ada Generation", "NVIDIA RTX A6000"]),
        ("1g.10gb", ["1g.10gb", "NVIDIA H100 80GB HBM3 MIG 1g.10gb"], ["2g.10gb", "a100"]),
        ("mig-3g.71gb", ["NVIDIA H200 MIG 3g.71gb"], ["NVIDIA H200 MIG 1c.3g.71gb"]),
        ("A100 1g.10gb", ["NVIDIA A100 80GB PCIe MIG 1g.10gb"], ["NVIDIA H100 MIG 1g.10gb"]),
        ("X900", ["NVIDIA X900-SXM7-300GB"], ["NVIDIA X9000", "NVIDIA X900 Ti"]),
        ("rtx7090ti", ["NVIDIA GeForce RTX 7090 Ti"], ["NVIDIA GeForce RTX 7090"]),
        ("A100", ["GRID A100X-40C", "GRID A100D-1-10C", "NVIDIA PG509-210"], ["NVIDIA A10M"]),
        ("a100l", ["GRID A100D-80C", "NVIDIA PG509-210"], ["GRID A100D-40C", "A100-PCIE-40GB"]),
        ("H100", ["NVIDIA H100XM-80C", "NVIDIA H100L-94C"], ["NVIDIA H200X-141C"]),
        ("h200nvl", ["NVIDIA H200 NVL"], ["NVIDIA H200", "NVIDIA H100 NVL"]),
        ("mig-1g.10gb.me", ["NVIDIA A100 MIG 1g.10gb+me"], ["NVIDIA A100 MIG 1g.10gb"]),
        ("NVIDIA", ["NVIDIA L4", "NVIDIA X900", "1g.10gb"], []),
        ("gpu", ["Tesla T4", "fast"], []),
        ("tesla", ["Tesla T4", "NVIDIA H100 PCIe", "tesla"], ["NVIDIA GeForce RTX 4090"]),
        ("geforce", ["NVIDIA GeForce RTX 4090", "GeForce GTX 1080"], ["Quadro RTX 4000"]),
        ("quadro", ["Quadro RTX 4000", "NVIDIA RTX A6000"], ["Tesla P40", "GeForce RTX 2080"]),
        ("kepler", ["Tesla K80", "Tesla K40m"], ["GeForce GTX TITAN X"]),
        ("pascal", ["Tesla P100-PCIE-16GB", "TITAN X (Pascal)"], ["Tesla V100-SXM2-16GB"]),
        ("volta", ["Tesla V100S-PCIE-32GB", "NVIDIA TITAN V", "volta"], ["Tesla T4"]),
        ("volta32", ["Tesla V100-SXM2-32GB", "Quadro GV100"], ["Tesla V100-SXM2-16GB"]),
        ("turing", ["Tesla T4", "Quadro RTX 6000"], ["NVIDIA RTX 6000 Ada Generation"]),
        ("Ampere", ["NVIDIA A40", "NVIDIA GeForce RTX 3080 Laptop GPU"], ["A100 MIG 1g.5gb"]),
        ("ada", ["NVIDIA L40S", "NVIDIA RTX 6000 Ada Generation"], ["Quadro RTX 6000"]),
        ("nvidia_hopper", ["NVIDIA GH200 480GB", "NVIDIA H100XM-80C"], ["NVIDIA B200"]),
        ("blackwell", ["NVIDIA B200", "NVIDIA RTX PRO 6000 Blackwell Server Edition"], ["H200"]),
        (".*", [], ["NVIDIA L4"]),
    ],
)
def test_models_match_as_whole_names(model, yes, no):
    assert [name for name in yes + no if model_matches(model, from_label(name))] == yes
    assert grep(model_pattern([model]), yes + no) == yes


@pytest.mark.parametrize(
    ("label", "card", "other"),
    [
        ("v100l", "V100-32GB", "V100-16GB"),
        ("p100l", "P100-16GB", "P100-12GB"),
        ("A100.80gb", "A100-80GB", "A100-40GB"),
        ("a100l", "A100-80GB", "A100-40GB"),
        ("a10080gb", "A100-80GB", "A100-40GB"),
        ("ampere_a100", "A100-40GB", "A40"),
        ("ada6000", "RTX 6000 Ada", "RTX 6000"),
        ("h200nvl", "H200", "H100"),
        ("h100nvl", "H100-94GB", "H100-80GB"),
    ],
)
def test_a_site_s_own_label_is_its_card(label, card, other):
    gpu = from_label(label)
    assert identify(label).name == card
    assert model_matches(card, gpu) and model_matches(label, gpu)
    assert not model_matches(other, gpu)


def test_a_word_is_known_only_if_all_of_it_is():
    known = ["volta", "tesla", "gpu", "a100l", "v100-32", "h100_pcie", "1g.10gb", "a100_3g.20gb"]
    unknown = ["fast", "a100_ib", "mi250", "volta99", "x900_1g.5gb", ""]
    assert [word for word in known + unknown if is_known_word(word)] == known


def test_the_node_s_awk_takes_the_longest_pattern():
    pattern = model_pattern(["tesla", "ampere", "rtx", "turing16"])
    program = 'tolower($0) ~ ENVIRON["pattern"]'
    names = "Tesla T4\nGeForce GTX 1080\nNVIDIA GeForce RTX 4090\n"
    found = subprocess.run(
        ["awk", program], input=names, env={"pattern": pattern}, text=True, capture_output=True
    )
    assert found.stdout == "Tesla T4\nNVIDIA GeForce RTX 4090\n"


def test_a_slice_under_its_cards_name_is_not_that_card():
    assert not model_matches("A100", Gpu(name="A100-SXM4-40GB", uuid="MIG-1234"))


def test_each_catalogue_card_matches_itself_and_no_other():
    gpus = [Gpu(name=card.name, memory_mib=card.memory_mib) for card in cards()]
    for card in cards():
        assert identify(card.name) == card
        assert [gpu.name for gpu in gpus if model_matches(card.name, gpu)] == [card.name]


def grep(pattern, names):
    found = subprocess.run(
        ["grep", "-Ei", "--", pattern], input="\n".join(names), text=True, capture_output=True
    )
    assert found.returncode < 2
    assert not found.stderr
    return found.stdout.splitlines()


ALL_NAMES = [*NAMES, *(card.name for card in cards())]
WORDS = ["A100", "h100", "RTX", "2080", "Ti", "80GB", "40", "PCIe", "nvl", "MIG", "1g.10gb", "x.y"]
MODELS = st.one_of(
    st.sampled_from(ALL_NAMES),
    st.lists(st.sampled_from(WORDS), min_size=1, max_size=5).map("-".join),
    st.text(max_size=12),
)


@settings(max_examples=120, deadline=None, derandomize=True)
@given(st.lists(MODELS, min_size=1, max_size=3))
def test_the_pattern_under_grep_agrees_with_model_matches(models):
    pattern = model_pattern(models)
    assert re.fullmatch(r"[a-z0-9^$.*+?|()\[\]-]+", pattern)
    expected = [n for n in ALL_NAMES if any(model_matches(m, Gpu(name=n)) for m in models)]
    assert grep(pattern, ALL_NAMES) == expected


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.sampled_from(ALL_NAMES) | st.lists(st.sampled_from(WORDS), min_size=1).map(" ".join))
def test_any_card_can_be_asked_for_by_its_reported_name(name):
    assert model_matches(name, from_label(name))


def test_a_name_spelt_as_in_the_catalogue_is_read_as_any_other_spelling_is():
    for name in {model.name for model in names.models().values()}:
        assert names.parse(name) == names.parse(name.lower())
