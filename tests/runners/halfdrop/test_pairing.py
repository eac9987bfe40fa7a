import pytest

from runners.depth.model import initialise_network
from runners.depth.training.recipes import get_recipe
from runners.depth.training.streams import RandomStreams
from runners.halfdrop.pairing import PairingHasher

PUBLISHED = {
    201: (
        "c9c3313290fbce157db15395e09dcb12a756f952e369accc61289a15a48cf27e",
        "4f69b6ac6ce124b934acd94a9e997a17c04b0ac6f5c085b4ea536e63d5d8d84d",
        "20c62cd0a76bf5f7129889e9382f23913ac9cc811c0dae310708ae81daa80002",
        [39076, 38858, 39087, 39006],
    ),
    202: (
        "4001ac95fe471ba7e4c06a77422c20fa3238a75146cba177d381b91ca35b7e36",
        "7c21568fdf81b4c16c8589a5e9505272006c581d8a4966d281bca05bdf688187",
        "ec3ec32b1e50367a1415eb3b62687b3961c04d063d1387590a9ee2d9ab7ec3f8",
        [39276, 39101, 38985, 39094],
    ),
    203: (
        "fcb63e7e53502fb9344295e25cba3a084d73239f47546ee4e286902af604fad4",
        "b444a2fcae98f37163082811e712752fcfe2645de7669c2e6c74ad093d859849",
        "34bc3879d52dfc26d28b2b24465267ab6997ee24de73f8ca19adeed77750a937",
        [39004, 38774, 39152, 39128],
    ),
}


def compute_pairing_record(arm, seed, widths, epochs):
    pairing, streams = (
        PairingHasher(initialise_network(widths, seed), "data"),
        RandomStreams(seed, 50_000, 64),
    )
    for _ in range(epochs):
        pairing.hash_epoch_draws(streams.sample_epoch_order_and_skips(get_recipe(arm).drop))
    return pairing.to_arrays()


@pytest.mark.parametrize("seed", PUBLISHED)
def test_the_published_hashes_and_skip_counts_reproduce(seed):
    record = compute_pairing_record("subset15", seed, (784, 2500, 2000, 1500, 1000, 500, 10), epochs=100)
    hashes = (record[name].item() for name in ("initial", "order", "draws"))
    assert (*hashes, record["skips"].tolist()) == PUBLISHED[seed]


def test_subsets_of_one_seed_differ_only_in_their_gates():
    no_branches, two_branches, all_branches = (
        compute_pairing_record(f"subset{subset}", 201, (3,) * 7, epochs=2) for subset in (0, 5, 15)
    )
    for name in ("initial", "order", "draws"):
        assert no_branches[name] == two_branches[name] == all_branches[name]
    assert len({record["gates"].item() for record in (no_branches, two_branches, all_branches)}) == 3
    assert no_branches["skips"].tolist() == [0, 0, 0, 0]
    assert two_branches["skips"].tolist() == (all_branches["skips"] * [1, 0, 1, 0]).tolist()
