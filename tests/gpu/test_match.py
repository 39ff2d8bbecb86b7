import pytest

from gpulane.errors import BadInput
from gpulane.gpu.card import Gpu, GpuRequest, Host
from gpulane.gpu.catalogue import cards, from_label
from gpulane.gpu.match import describe_gpus, describe_request, fitting, least_reported_mib, mismatch
from gpulane.gpu.simulate import simulated_host

T4 = Gpu(name="Tesla T4", memory_mib=15360)
A100 = Gpu(name="NVIDIA A100-SXM4-40GB")
SLICE = Gpu(name="NVIDIA A100-SXM4-40GB MIG 2g.10gb", memory_mib=9984, parent="GPU-1")
DEAD = Gpu(name="Tesla T4", memory_mib=15360, state="unhealthy")
HOST = Host(cuda="12.4", gpus=(A100, DEAD, T4, SLICE))


def box(gb, **more):
    return GpuRequest(memory_mib=gb * 1024, memory_is_nominal=True, **more)


@pytest.mark.parametrize(
    ("gb", "fits", "too_small"),
    [(12, 11441, 11264), (16, 14917, 12288), (24, 22478, 20480), (48, 45373, 40960)],
)
def test_gb_is_the_size_on_the_box(gb, fits, too_small):
    assert too_small < least_reported_mib(box(gb)) <= fits


def test_every_card_fits_its_own_size_and_no_larger_one():
    for card in cards():
        assert least_reported_mib(box(card.size_gb)) <= card.memory_mib, card
        assert least_reported_mib(box(card.size_gb + 1)) > card.memory_mib, card


def test_mib_is_exact():
    assert least_reported_mib(GpuRequest()) is None
    assert fitting(GpuRequest(memory_mib=15360), HOST) == [T4, A100]
    assert fitting(GpuRequest(memory_mib=15361), HOST) == [A100]


@pytest.mark.parametrize(
    ("label", "most"),
    [("t4", 15360), ("a30", 24576), ("a40", 46068), ("a100_80gb", 81920), ("2080ti", 11264)],
)
def test_a_label_fits_the_most_that_its_card_may_report(label, most):
    for gpu in (from_label(label), Gpu(name=label)):
        assert mismatch(GpuRequest(memory_mib=most), gpu, Host()) is None
        assert mismatch(GpuRequest(memory_mib=most + 1), gpu, Host())


def test_a_slice_fits_the_size_in_its_profile():
    assert mismatch(box(18), from_label("1g.18gb"), Host()) is None
    assert mismatch(box(19), from_label("1g.18gb"), Host())
    assert mismatch(GpuRequest(memory_mib=18 * 1024), from_label("1g.18gb"), Host())


def test_the_smallest_healthy_gpu_comes_first():
    assert fitting(GpuRequest(), HOST) == [SLICE, T4, A100]
    assert fitting(GpuRequest(count=2), HOST) == [T4, A100]
    assert fitting(GpuRequest(models=("A100",)), HOST) == [A100]


@pytest.mark.parametrize(
    ("request_", "reason"),
    [
        (GpuRequest(models=("A100", "H100")), "it is not A100 or H100"),
        (box(24), "it has 15,360 MiB of memory, less than 24 GB"),
        (GpuRequest(min_capability=(10, 0)), "its capability is 7.5, below 10.0"),
        (GpuRequest(max_capability=(7, 0)), "its capability is 7.5, above 7.0"),
        (GpuRequest(cuda=(12, 10)), "its driver runs CUDA up to 12.4, not 12.10"),
        (box(16, min_capability=(7, 5), max_capability=(7, 5), cuda=(12, 4)), None),
    ],
)
def test_says_why_a_card_does_not_fit(request_, reason):
    assert mismatch(request_, T4, HOST) == reason


def test_the_unknown_does_not_count_against_a_card():
    assert mismatch(box(80, min_capability=(9, 0), cuda=(13, 0)), Gpu(name="new"), Host()) is None


def test_descriptions():
    request = box(40, count=2, min_capability=(8, 0))
    assert describe_request(request) == "2 GPUs of 40 GB with capability 8.0 or more"
    request = GpuRequest(models=("L4", "T4"), memory_mib=1500, cuda=(12, 2))
    assert describe_request(request) == "1 L4 or T4 GPU of 1,500 MiB with a driver for CUDA 12.2"
    assert describe_request(GpuRequest(count=0)) == "no GPU"
    assert describe_gpus([T4, DEAD, T4]) == (
        "2 x Tesla T4 (15 GiB), 1 x Tesla T4 (15 GiB, unhealthy)"
    )


def test_a_simulated_host_has_matchable_cards_with_stable_distinct_uuids():
    host = simulated_host("T4:2, a100-80gb")
    assert host.simulated
    assert host == simulated_host("t4:2,A100-80GB:1")
    assert len({gpu.uuid[:12] for gpu in host.gpus}) == 3
    assert [gpu.index for gpu in fitting(box(80, models=("A100",), cuda=(12, 8)), host)] == [2]


@pytest.mark.parametrize(
    ("spec", "said"),
    [
        ("", "no model"),
        ("4", "no model"),
        ("T4:2,", "no model"),
        ("RTX4091:2", "RTX 4090"),
        ("1g.5gb", "MIG slice"),
        ("T4:0", "from 1 to 256"),
        ("T4:two", "from 1 to 256"),
        ("T4:" + "9" * 5000, "from 1 to 256"),
        ("T4:200,L4:200", "more than 256"),
    ],
    ids=lambda value: value[:16],
)
def test_a_bad_simulation_is_refused(spec, said):
    with pytest.raises(BadInput, match=said):
        simulated_host(spec)
