"""A fixture stands for what users already have, so it never changes. If a test fails on one, fix the code."""

import hashlib

from tests.releases.fixtures import RELEASES, RELEASES_DIRECTORY

SHA256 = {
    "1/archive.zip": "2b93eed632d8bdba3922840d3cd69841f8e305bfbb3a187a4e87a3df792da577",
    "1/lab.tar.xz": "72f4405a3fc578ecaa3b6be5854dc173aba82ffbbdfc06f979dfacc35268df02",
    "1/project.toml": "95189acb91dcb537b4ad4fb61208438d921a76c9e655f071e4613ca5668882f2",
    "1/recorded.json.xz": "2699ebee2869be4629cd7f8e887d1e76efc9a4c9969adbfe882fbc87ff117420",
    "1/surface.json": "14b5c61fc54a134303be0dd3615eb871c70d03330e421f92f590bbf8cf2c5efa",
    "2/archive.zip": "b2385dd317f8b38a616cb03573f79dfe8024b11d954a0ecb4b376ce6781d1fc6",
    "2/lab.tar.xz": "6906b24b39d87fc42e2c98b535e7ae6455bb84dda070b2d236838ee56cf8a2c9",
    "2/project.toml": "4ae7470e53e9721940411e7bb1464db0ca3c68fbb9058d598e872f6e70dc75df",
    "2/recorded.json.xz": "0b20628bbc3b1748024d3b06be8ad4e624f3c31a8ab181c8487bffbb9999fcca",
    "2/surface.json": "41cff8e430bdff3dd514282a3ee6079dbd3d1f12a99ecb7b2e36b57a5bd55602",
}


def test_the_fixtures_are_as_their_releases_made_them():
    files = [
        file for release in RELEASES for file in release.directory.glob("[!._]*") if file.suffix != ".py"
    ]
    actual = {
        str(file.relative_to(RELEASES_DIRECTORY)): hashlib.sha256(file.read_bytes()).hexdigest()
        for file in files
    }
    assert actual == SHA256
